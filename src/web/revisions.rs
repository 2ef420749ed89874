//! The config history endpoints.

use actix_web::HttpRequest;
use actix_web::web::{Json, Path};
use serde::Serialize;
use utoipa::ToSchema;

use super::config_change::{ChangeQuery, JsonWithEtag, Precondition, apply_edit};
use super::{ApiResult, AppState};
use crate::control::{ChangeReport, Edit, Revision, RevisionDetail};

#[derive(Serialize, ToSchema)]
pub(super) struct RevisionList {
    items: Vec<Revision>,
}

/// Earlier configs, newest first
#[utoipa::path(
    get,
    path = "/api/v1/history",
    responses((status = OK, description = "OK", body = RevisionList))
)]
pub(crate) async fn list_revisions(app: AppState) -> Json<RevisionList> {
    let items = app.config_manager.list_revisions().await;
    Json(RevisionList { items })
}

/// One earlier config, secrets masked
#[utoipa::path(
    get,
    path = "/api/v1/history/{number}",
    responses((status = OK, description = "OK", body = RevisionDetail))
)]
pub(crate) async fn get_revision(
    app: AppState,
    number: Path<u64>,
) -> ApiResult<Json<RevisionDetail>> {
    Ok(Json(
        app.config_manager.read_revision_detail(*number).await?,
    ))
}

/// Roll back to an earlier config
#[utoipa::path(
    post,
    path = "/api/v1/history/{number}/rollback",
    params(ChangeQuery, Precondition),
    responses((status = OK, description = "OK", body = ChangeReport))
)]
pub(crate) async fn roll_back_config(
    app: AppState,
    request: HttpRequest,
    number: Path<u64>,
) -> ApiResult<JsonWithEtag<ChangeReport>> {
    apply_edit(app, &request, Edit::Rollback(*number)).await
}
