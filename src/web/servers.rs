//! The endpoints of `[servers.NAME]`.

use actix_web::HttpResponse;
use actix_web::http::header::ContentDisposition;
use actix_web::web::{Path, block};

use super::error::ApiError;
use super::{ApiResult, AppState};
use crate::control::EntryName;

/// Export a server's address map
///
/// CSV with one row for each point that the server serves.
#[utoipa::path(
    get,
    path = "/api/v1/servers/{name}/map",
    tag = "config",
    responses((status = OK, description = "OK", body = String, content_type = "text/csv"))
)]
pub(crate) async fn export_server_map(app: AppState, name: Path<String>) -> ApiResult {
    let (config, name) = (app.gateway.get_config(), name.into_inner());
    let Some(server) = config.find_server(&name).map(|it| it.connector.clone()) else {
        let section = "servers".into();
        return Err(EntryName { section, name }.to_not_found_error().into());
    };
    let csv = block(move || server.export_map(&config.create_snapshot())).await?;
    Ok(HttpResponse::Ok()
        .content_type("text/csv; charset=utf-8")
        .insert_header(ContentDisposition::attachment(format!("{name}.csv")))
        .body(csv.map_err(ApiError::internal)?))
}
