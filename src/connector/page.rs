//! The part of a registry row that the web page uses.

/// How the page presents a connector type. Its forms are generated from the config schema.
#[derive(Clone, Copy)]
pub struct PageSettings {
    /// One sentence for the type chooser.
    pub summary: &'static str,
    /// Config keys that the form shows first, in this order. Required keys follow them.
    pub primary_keys: &'static [&'static str],
    /// Placeholder values, by config key.
    pub examples: &'static [(&'static str, &'static str)],
    /// Field labels that differ from the capitalized key, by config key.
    pub labels: &'static [(&'static str, &'static str)],
    /// The name and text of each JavaScript module that extends the page. The page imports
    /// [`Self::EXTENSION_FILE`], whose default export is a `PageExtension` (see docs/page.md).
    pub files: &'static [(&'static str, &'static str)],
}

impl PageSettings {
    pub const EXTENSION_FILE: &str = "extension.js";

    /// Generic forms and screens only.
    pub const DEFAULT: Self = Self {
        summary: "",
        primary_keys: &[],
        examples: &[],
        labels: &[],
        files: &[],
    };
}
