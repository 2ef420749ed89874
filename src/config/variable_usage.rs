//! Finds the variables that a config defines or uses, in order to reject a misspelled `--var`.

use std::collections::BTreeSet;
use std::sync::LazyLock;

use regex::Regex;
use toml::de::{DeTable, DeValue};

use crate::model::{ConfigIssues, ConfigPath, format_suggestion};

/// Matches a use of `vars`. One group captures the name, unless the whole table is used.
static USE_PATTERN: LazyLock<Regex> = LazyLock::new(|| {
    let substitution = r"\$\{vars\.([^}]+)\}";
    let field = r"\.\??([0-9A-Za-z_]+)";
    // `vars["name"]` in CEL, or `index .gateway.vars "name"` in a template.
    let index = r#"(?:\[ *| +)\\?["'`]([^"'`\\]+)"#;
    let whole_gateway = r"[ ({]\.gateway[ )|}]";
    let pattern =
        format!(r#"{substitution}|[."']vars(?-u:\b)(?:{field}|{index})?|{whole_gateway}"#);
    Regex::new(&pattern).expect("the pattern is constant and valid")
});

#[derive(Default)]
pub(super) struct VariableUsage {
    names: BTreeSet<String>,
    /// An expression or a template reads `gateway.vars` as a whole, or with a computed name.
    uses_whole_table: bool,
}

impl VariableUsage {
    /// `document` must not have its overrides applied or its variables expanded.
    pub(super) fn from_document(document: &DeTable<'_>) -> Self {
        let mut usage = Self::default();
        let gateway = document.get("gateway");
        let vars = gateway.and_then(|it| it.get_ref().get("vars")?.get_ref().as_table());
        let names = vars.into_iter().flat_map(|table| table.keys());
        usage.names.extend(names.map(|it| it.get_ref().to_string()));
        usage.scan_table(document);
        usage
    }

    pub(super) fn scan_table(&mut self, table: &DeTable<'_>) {
        table.values().for_each(|it| self.scan_value(it.get_ref()));
    }

    fn scan_value(&mut self, value: &DeValue<'_>) {
        match value {
            DeValue::Table(table) => self.scan_table(table),
            DeValue::Array(items) => items.iter().for_each(|it| self.scan_value(it.get_ref())),
            DeValue::String(text) => {
                for captures in USE_PATTERN.captures_iter(text) {
                    let name = captures.iter().skip(1).flatten().next();
                    self.uses_whole_table |= name.is_none();
                    self.names.extend(name.map(|it| it.as_str().to_owned()));
                }
            }
            _ => {}
        }
    }

    /// Records an error for each of `overrides` that would have no effect.
    pub(super) fn check_overrides(
        &self,
        overrides: &[(String, String)],
        issues: &mut ConfigIssues,
    ) {
        for (name, _) in overrides {
            if !self.uses_whole_table && !self.names.contains(name) {
                let suggestion = format_suggestion(name, self.names.iter().map(String::as_str));
                let message = format!(
                    "`--var` sets `{name}`, which the config neither defines nor uses; {suggestion}"
                );
                issues.add_error(ConfigPath::from_section("gateway").join("vars"), message);
            }
        }
    }
}
