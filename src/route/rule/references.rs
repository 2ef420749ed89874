//! The parts of a rule by key, for checks of the names that they use.

use super::Rule;
use crate::expr::{Expression, Reference};
use crate::model::ConfigPath;

impl Rule {
    pub(in crate::route) fn get_condition(&self) -> Option<&Expression> {
        self.when.as_ref()
    }

    /// The references of each template, with its path under `route_key`.
    pub(in crate::route) fn list_template_references(
        &self,
        route_key: &ConfigPath,
    ) -> Vec<(ConfigPath, &[Reference])> {
        let templates = [
            (&["topic"][..], &self.topic),
            (&["path"], &self.path),
            (&["data"], &self.data),
            (&["reply", "topic"], &self.reply_topic),
            (&["reply", "data"], &self.reply_data),
        ];
        let templates = templates.into_iter().filter_map(|(names, template)| {
            let references = template.as_ref()?.references();
            let key = (names.iter()).fold(route_key.clone(), |key, name| key.join(*name));
            Some((key, references))
        });
        let headers = self.headers.iter().map(|(name, template)| {
            let key = route_key.join("headers").join(name.as_str());
            (key, template.references())
        });
        templates.chain(headers).collect()
    }
}
