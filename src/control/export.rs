//! Exports a config for a push: one self-contained document, without local sections or secrets.

use std::io;
use std::path::{Path, PathBuf};

use toml_edit::{DocumentMut, Item, TomlError};

use super::local_keys::LOCAL_SECTIONS;
use super::secrets::SecretMasker;
use super::{ConfigChangeError, edit};
use crate::config::{Report, check_syntax, read_text};
use crate::registry::CONNECTOR_TYPES;

#[derive(Debug, thiserror::Error)]
pub(crate) enum ExportError {
    #[error(transparent)]
    Read(#[from] io::Error),
    #[error(transparent)]
    Syntax(#[from] Report),
    #[error(transparent)]
    Parse(#[from] TomlError),
    #[error(transparent)]
    Edit(#[from] ConfigChangeError),
    #[error(
        "{} is empty, and would remove every input and output; if you mean that, put the line \
         `[inputs]` in it",
        path.display()
    )]
    Empty { path: PathBuf },
    #[error("the config still has the output `{name}`; only an orphaned queue can be dropped")]
    OutputStillConfigured { name: String },
    #[error("the profile `{name}`")]
    Profile { name: String, source: Box<Self> },
    #[error(
        "`{key}` is a misspelt key, or a secret that the broker could read; secrets travel as \
         references: {{ file = \"...\" }}, {{ env = \"...\" }}, or \"${{vars.NAME}}\" for a URL"
    )]
    InlineSecret { key: String },
}

/// Removes `[gateway]`, `[web]` and `[ota]`, and inlines the profiles that are in files. Fails if
/// the config has any of `dropped_outputs`.
pub(crate) fn export_for_push(
    file: &Path,
    dropped_outputs: &[String],
) -> Result<String, ExportError> {
    let text = read_valid_toml(file)?;
    // An empty config has no connector that could be unhealthy, so it would pass every trial.
    if text.parse::<DocumentMut>()?.is_empty() {
        return Err(ExportError::Empty { path: file.into() });
    }
    let mut document: DocumentMut = edit::copy_keys(&text, "", LOCAL_SECTIONS)?.parse()?;
    let outputs = document.get("outputs");
    if let Some(name) = dropped_outputs
        .iter()
        .find(|name| outputs.is_some_and(|it| it.get(*name).is_some()))
    {
        return Err(ExportError::OutputStillConfigured { name: name.clone() });
    }
    let profiles = document
        .get_mut("profiles")
        .and_then(Item::as_table_like_mut);
    for (name, profile) in profiles
        .into_iter()
        .flat_map(|profiles| profiles.iter_mut())
    {
        if let Some(path) = profile.get("file").and_then(Item::as_str) {
            let text = read_valid_toml(&file.with_file_name(path)).map_err(|error| {
                ExportError::Profile {
                    name: name.get().into(),
                    source: error.into(),
                }
            })?;
            *profile = toml_edit::value(
                text.parse::<DocumentMut>()?
                    .into_table()
                    .into_inline_table(),
            );
        }
    }
    let text = document.to_string();
    let masker = SecretMasker::new(CONNECTOR_TYPES);
    if let Some(key) = masker.find_inline_secret(&text) {
        return Err(ExportError::InlineSecret { key });
    }
    Ok(masker.mask_comments(&text))
}

fn read_valid_toml(file: &Path) -> Result<String, ExportError> {
    let text = read_text(file)?;
    check_syntax(file, &text)?;
    Ok(text)
}
