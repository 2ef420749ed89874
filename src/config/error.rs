//! The errors of validating a config's values. The caller reports each with the value's key.

use crate::model::{ConfigPath, Size};

#[derive(Debug, thiserror::Error)]
pub(crate) enum ConfigError {
    #[error("the file is over the limit of {max_size}; let devices of one model share a profile")]
    FileTooLarge { max_size: Size },
    #[error("this must be a table; start it with the line `[{key}]`")]
    NotTable { key: ConfigPath },
    #[error(
        "use up to {max_bytes} letters, digits, `-`, `_` and `.`, since the id goes into topics"
    )]
    InvalidGatewayId { max_bytes: usize },
    #[error("`{name}` is not set in this gateway's `[gateway.vars]`; {suggestion}")]
    UnknownVariable { name: String, suggestion: String },
    #[error(
        "`{name}` is of type {type_name}, so it must be the whole value and not a part of a string"
    )]
    VariableNotScalar {
        name: String,
        type_name: &'static str,
    },
    #[error("there is no `[connections.{name}]`; {suggestion}")]
    UnknownConnection { name: String, suggestion: String },
    #[error(r#"`[connections.{name}]` needs `type = "{expected_type}"` to be used here"#)]
    ConnectionTypeMismatch {
        name: String,
        expected_type: &'static str,
    },
    #[error(r#"this config does not fit in {configured}; set `memory = "{required}"` or more, or lower `max_message`"#)]
    InsufficientMemory { configured: Size, required: Size },
    #[error(r#"this config runs in {configured}, but a config change, many large messages or heavy use of the API can exceed that; set `memory = "{required}"` or more"#)]
    InsufficientMemoryForChanges { configured: Size, required: Size },
    #[error(r#"this config does not fit in {configured}, since loading it takes {required} before its points and routes are counted; raise `memory`, or let devices of one model share a profile"#)]
    InsufficientMemoryToLoad { configured: Size, required: Size },
    #[error(
        "this config needs {required} file descriptors, and the hard limit is {limit}; raise it \
         with `LimitNOFILE=` or `ulimit -Hn`, or lower `max_clients`"
    )]
    InsufficientDescriptors { required: usize, limit: usize },
}
