//! The errors of the point endpoints, and their status codes.

use std::time::Duration;

use actix_web::http::StatusCode;

use crate::connector::tool::ToolError;
use crate::web::error::ApiError;

#[derive(Debug, thiserror::Error)]
pub(crate) enum PointApiError {
    #[error("there is no {type_title} input `{name}`")]
    UnknownInput {
        type_title: &'static str,
        name: String,
    },
    #[error("input `{input}` has no device `{device}`")]
    UnknownDevice { input: String, device: String },
    #[error("input `{input}` was removed before it received the command")]
    InputRemoved { input: String },
    #[error("input `{input}` stopped before it replied; read the value to see if it was written")]
    WriteAborted { input: String },
    #[error(
        "input `{input}` did not reply within {} s; read the value to see if it was written",
        timeout.as_secs()
    )]
    WriteTimeout { input: String, timeout: Duration },
}

impl From<PointApiError> for ApiError {
    fn from(error: PointApiError) -> Self {
        let status = match error {
            PointApiError::UnknownInput { .. } | PointApiError::UnknownDevice { .. } => {
                StatusCode::NOT_FOUND
            }
            PointApiError::InputRemoved { .. } => StatusCode::CONFLICT,
            PointApiError::WriteAborted { .. } | PointApiError::WriteTimeout { .. } => {
                StatusCode::BAD_GATEWAY
            }
        };
        Self::new(status, error)
    }
}

impl From<ToolError> for ApiError {
    fn from(error: ToolError) -> Self {
        let status = match error {
            ToolError::InvalidQuery(_)
            | ToolError::InvalidJson(_)
            | ToolError::InvalidParameter(_) => StatusCode::BAD_REQUEST,
            ToolError::InvalidSettings(_) | ToolError::InvalidFile(_) => {
                StatusCode::UNPROCESSABLE_ENTITY
            }
            ToolError::InvalidJsonConfig(_) | ToolError::InvalidTomlConfig(_) => {
                StatusCode::CONFLICT
            }
            ToolError::Device(_) => StatusCode::BAD_GATEWAY,
            ToolError::Internal(_) => StatusCode::INTERNAL_SERVER_ERROR,
        };
        Self::new(status, error)
    }
}
