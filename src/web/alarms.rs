//! The live state of point alarms, and the preview of an alarm before it is saved.

use actix_web::web::{Json, Payload, Query};
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use super::request::{self, ADMIN_BODY_LIMIT};
use super::{ApiResult, AppState};
use crate::control::{Entry, EntryName, EntrySettings};
use crate::model::status::AlarmSeverity;
use crate::model::{ConfigIssues, ConfigPath};
use crate::points::PointHandle;
use crate::points::alarm::{AlarmPhase, AlarmRule, ConditionResult, InstanceQuery};

const DEFAULT_PAGE_SIZE: usize = 200;
const MAX_PAGE_SIZE: usize = 1000;

#[derive(Default, Deserialize, IntoParams)]
#[serde(default)]
#[into_params(parameter_in = Query)]
pub(super) struct InstanceParameters {
    /// Selects the instances of one alarm.
    alarm: String,
    #[param(inline)]
    state: Option<AlarmPhase>,
    /// A case-insensitive substring of the `source`.
    search: String,
    offset: usize,
    /// 200 by default, 1,000 at most.
    limit: Option<usize>,
}

#[derive(Serialize, ToSchema)]
pub(super) struct AlarmInstancePage {
    /// The number of matching instances on all pages.
    total: usize,
    items: Vec<AlarmInstance>,
}

#[derive(Serialize, ToSchema)]
struct AlarmInstance {
    alarm: String,
    /// The point, as `input/device/point`.
    source: String,
    severity: AlarmSeverity,
    state: AlarmPhase,
    /// When it was raised. Null unless it is active.
    #[schema(required, format = DateTime)]
    since: Option<String>,
    #[serde(flatten)]
    evaluation: AlarmEvaluation,
}

/// A point's latest reading, and the result of an alarm's conditions for it.
#[derive(Default, Serialize, ToSchema)]
struct AlarmEvaluation {
    #[schema(required, value_type = Value)]
    value: Option<serde_json::Value>,
    #[schema(required)]
    units: Option<String>,
    #[schema(required)]
    bad: Option<String>,
    outcome: AlarmOutcome,
    /// Why a condition failed.
    #[schema(required)]
    error: Option<String>,
}

/// It is `hold` if neither condition is true, and `unread` before the point's first reading.
#[derive(Default, Serialize, ToSchema)]
#[serde(rename_all = "snake_case")]
enum AlarmOutcome {
    Raise,
    Clear,
    Hold,
    Bad,
    Failed,
    #[default]
    Unread,
}

#[derive(Deserialize, ToSchema)]
struct AlarmPreviewRequest {
    name: String,
    /// The alarm's table.
    #[schema(value_type = Object)]
    config: EntrySettings,
}

#[derive(Default, Serialize, ToSchema)]
pub(super) struct AlarmPreview {
    /// The number of matching points.
    total: usize,
    /// The first 200 of them.
    items: Vec<AlarmPreviewItem>,
}

#[derive(Serialize, ToSchema)]
struct AlarmPreviewItem {
    source: String,
    #[serde(flatten)]
    evaluation: AlarmEvaluation,
}

impl AlarmEvaluation {
    fn new(rule: &AlarmRule, point: &PointHandle) -> Self {
        let mut evaluation = Self {
            units: point.descriptor().units.as_deref().map(str::to_owned),
            ..Self::default()
        };
        let state = point
            .table
            .get_reading_state(point.device_index, point.point_index);
        evaluation.outcome = match state.reading {
            None => AlarmOutcome::Unread,
            Some(Err(quality)) => {
                evaluation.bad = Some(quality.to_string());
                AlarmOutcome::Bad
            }
            Some(Ok(value)) => {
                evaluation.value = Some(value.to_json());
                match rule.evaluate_value(&value, &mut Vec::new()) {
                    Ok(ConditionResult::Raise) => AlarmOutcome::Raise,
                    Ok(ConditionResult::Clear) => AlarmOutcome::Clear,
                    Ok(ConditionResult::Hold) => AlarmOutcome::Hold,
                    Err(error) => {
                        evaluation.error = Some(error.to_string());
                        AlarmOutcome::Failed
                    }
                }
            }
        };
        evaluation
    }
}

/// The state of each point alarm on each of its points
///
/// Active instances come first, and then pending ones.
#[utoipa::path(
    get,
    path = "/api/v1/alarms",
    params(InstanceParameters),
    responses((status = OK, description = "OK", body = AlarmInstancePage))
)]
pub(super) async fn list_alarm_instances(
    app: AppState,
    parameters: Query<InstanceParameters>,
) -> Json<AlarmInstancePage> {
    let (total, instances) = app.gateway.query_alarm_instances(&InstanceQuery {
        alarm: Some(&*parameters.alarm).filter(|name| !name.is_empty()),
        phase: parameters.state,
        search: &parameters.search,
        offset: parameters.offset,
        limit: parameters
            .limit
            .unwrap_or(DEFAULT_PAGE_SIZE)
            .min(MAX_PAGE_SIZE),
    });
    let config = app.gateway.get_config();
    let points = config.create_snapshot().points;
    let items = instances.into_iter().map(|instance| {
        let rule = config.alarms.iter().find(|it| it.name == instance.alarm);
        let reference = instance.source.parse().ok();
        let point = reference.and_then(|reference| points.find_point(&reference));
        AlarmInstance {
            alarm: instance.alarm,
            source: instance.source,
            severity: instance.severity,
            state: instance.phase,
            since: instance.since,
            evaluation: rule
                .zip(point)
                .map_or_default(|(rule, point)| AlarmEvaluation::new(rule, &point)),
        }
    });
    Json(AlarmInstancePage {
        total,
        items: items.collect(),
    })
}

/// Try an alarm on the live values
///
/// Raises nothing, and ignores `delay`. 422 with diagnostics if the alarm is invalid.
#[utoipa::path(
    post,
    path = "/api/v1/alarm-preview",
    request_body = AlarmPreviewRequest,
    responses((status = OK, description = "OK", body = AlarmPreview))
)]
pub(super) async fn preview_alarm(app: AppState, body: Payload) -> ApiResult<Json<AlarmPreview>> {
    let AlarmPreviewRequest { name, config } = request::read_json(body, ADMIN_BODY_LIMIT).await?;
    let entry_name = EntryName {
        section: "alarms".into(),
        name,
    };
    let entry = Entry {
        enabled: Some(true),
        config: Some(config),
    };
    let candidate = app
        .config_manager
        .validate_with_entry(entry_name.clone(), entry)
        .await?;
    let rule = candidate
        .alarms
        .iter()
        .find(|it| it.name == entry_name.name);
    let rule = rule.ok_or_else(|| entry_name.to_not_found_error())?;
    let points = app.gateway.get_config().create_snapshot().points;
    // The candidate has truncated point lists, so only the running config can check `point`.
    let key = ConfigPath::from_section("alarms")
        .join(&*rule.name)
        .join("point");
    let mut issues = ConfigIssues::default();
    points.validate_pattern(&rule.settings.point, key, &mut issues);
    app.config_manager.reject_if_invalid(issues, "")?;
    let mut matches = points.list_matches(&rule.settings.point);
    let first_page = matches.by_ref().take(DEFAULT_PAGE_SIZE);
    let items = Vec::from_iter(first_page.map(|(input, point)| AlarmPreviewItem {
        source: format!("{input}/{}/{}", point.device.name, point.descriptor().name),
        evaluation: AlarmEvaluation::new(rule, &point),
    }));
    Ok(Json(AlarmPreview {
        total: items.len() + matches.count(),
        items,
    }))
}
