//! Resolves the input name in a request path.

use std::sync::Arc;

use super::DriverType;
use super::error::PointApiError;
use crate::connector::Input;
use crate::web::AppState;

/// Returns the input `name` if it has the type `driver_type`.
pub(crate) fn find_input(
    app: &AppState,
    driver_type: &DriverType,
    name: &str,
) -> Result<Arc<dyn Input>, PointApiError> {
    let config = app.gateway.get_config();
    match config.find_input(name) {
        Some(input) if input.type_name == driver_type.name => Ok(input.connector.clone()),
        _ => Err(PointApiError::UnknownInput {
            type_title: driver_type.title,
            name: name.to_owned(),
        }),
    }
}
