//! A driver's built-in device profiles.

use actix_web::web::{Json, ThinData};
use serde::Serialize;
use utoipa::ToSchema;

use super::DriverType;
use crate::web::ApiResult;
use crate::web::error::ApiError;

#[derive(Serialize, ToSchema)]
pub(super) struct ProfileList {
    items: Vec<Profile>,
}

#[derive(Serialize, ToSchema)]
struct Profile {
    name: &'static str,
    /// In the format of a `[profiles.NAME]` table.
    #[schema(value_type = Object)]
    config: serde_json::Value,
}

/// Built-in device profiles
#[utoipa::path(
    get,
    path = "/profiles",
    responses((status = OK, description = "OK", body = ProfileList))
)]
pub(crate) async fn list_profiles(
    driver_type: ThinData<DriverType>,
) -> ApiResult<Json<ProfileList>> {
    let items = driver_type
        .driver
        .built_in_profiles
        .iter()
        .map(|&(name, text)| toml::from_str(text).map(|config| Profile { name, config }))
        .collect::<Result<_, _>>()
        .map_err(ApiError::internal)?;
    Ok(Json(ProfileList { items }))
}
