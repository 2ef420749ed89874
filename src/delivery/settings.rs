//! The settings that every output has.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::connector::OutputCapabilities;
use crate::model::topic::MAX_SUBJECT_BYTES;
use crate::model::{ConfigDuration, ConfigIssues, ConfigPath, Size};

const MIN_BATCH_SIZE: Size = Size::from_kib(1);
const MAX_BATCH_SIZE: Size = Size::from_mib(16);

/// Read from the output's table, together with the settings of its type.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct UplinkSettings {
    /// Send each event's headers; turn it off to save bytes.
    pub headers: bool,
    /// Send many events as one message; an InfluxDB output always does.
    pub batch: Option<BatchSettings>,
    /// The maximum number of bytes to send per second, such as `"20KiB"`.
    pub rate_limit: Option<Size>,
    /// Where to report lost events: `tagferry/<gateway id>/gap` by default, and nowhere if `""`.
    pub gap_topic: Option<String>,
}

impl Default for UplinkSettings {
    fn default() -> Self {
        Self {
            headers: true,
            batch: None,
            rate_limit: None,
            gap_topic: None,
        }
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct BatchSettings {
    /// The maximum number of events in one batch.
    pub max_events: u32,
    /// The maximum size of a batch before compression; a larger event is sent alone.
    pub max_size: Size,
    /// How long the first event of a batch may wait for more events.
    pub max_wait: ConfigDuration,
    /// How the events of a batch are laid out. It does not apply to InfluxDB.
    pub format: BatchFormat,
    /// How to compress each batch: `gzip` by default for InfluxDB, and otherwise `none`.
    pub compression: Option<Compression>,
    /// The topic of the batches: `tagferry/<gateway id>/batch` by default.
    pub topic: Option<String>,
}

impl Default for BatchSettings {
    fn default() -> Self {
        Self {
            max_events: 1000,
            // AWS IoT Core rejects a message over 128 KiB.
            max_size: Size::from_kib(120),
            max_wait: ConfigDuration::from_secs(1),
            format: BatchFormat::JsonLines,
            compression: None,
            topic: None,
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Compression {
    None,
    Gzip,
    Zstd,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum BatchFormat {
    JsonLines,
    JsonArray,
    RawLines,
}

impl UplinkSettings {
    /// Applies the defaults of an output that has its own line format, and reports the settings
    /// that contradict it.
    pub(crate) fn adapt_to_line_format(&mut self, key: &ConfigPath, issues: &mut ConfigIssues) {
        let (key, batch) = (key.join("batch"), self.batch.get_or_insert_default());
        if *batch.compression.get_or_insert(Compression::Gzip) == Compression::Zstd {
            let message = "this type of output supports only `gzip` and `none`";
            issues.add_error(key.join("compression"), message);
        }
        for (name, is_set) in [
            ("format", batch.format != BatchFormat::JsonLines),
            ("topic", batch.topic.is_some()),
        ] {
            if is_set {
                let message = format!("`{name}` does not apply to this type of output; remove it");
                issues.add_error(key.join(name), message);
            }
        }
    }

    /// Reports invalid settings; `key` is the output's path in the config.
    pub fn check(
        &self,
        key: &ConfigPath,
        capabilities: &OutputCapabilities,
        issues: &mut ConfigIssues,
    ) {
        if self.rate_limit == Some(Size(0)) {
            let message = "a limit of 0 would send nothing; remove the key for no limit";
            issues.add_error(key.join("rate_limit"), message);
        }
        let gap_topic = self.gap_topic.as_deref().filter(|topic| !topic.is_empty());
        if let Some(topic) = gap_topic {
            issues.ok_or_record(key.join("gap_topic"), check_topic(topic));
        }
        if let Some(batch) = &self.batch {
            batch.check(&key.join("batch"), issues);
        }
        if self.batch.is_some() && capabilities.encodes_records {
            let message =
                "`batch` does not apply, because this output has its own format; remove it";
            issues.add_error(key.join("batch"), message);
        }
        let remote_only = [
            ("batch", self.batch.is_some()),
            ("gap_topic", gap_topic.is_some()),
        ];
        for (name, is_set) in remote_only {
            if is_set && capabilities.is_key_value {
                let message = format!("`{name}` does not apply to a state output; remove it");
                issues.add_error(key.join(name), message);
            }
        }
    }

    /// The bytes that these settings need beyond the source's window.
    pub(crate) fn get_memory_bytes(&self) -> usize {
        self.batch
            .as_ref()
            .map_or(0, super::batch::get_memory_bytes)
    }
}

impl BatchSettings {
    pub(super) fn get_compression(&self) -> Compression {
        self.compression.unwrap_or(Compression::None)
    }

    fn check(&self, key: &ConfigPath, issues: &mut ConfigIssues) {
        if self.max_events == 0 {
            issues.add_error(key.join("max_events"), "`max_events` must be at least 1");
        }
        if !(MIN_BATCH_SIZE..=MAX_BATCH_SIZE).contains(&self.max_size) {
            let message = format!(
                "`max_size` is {}, but must be {MIN_BATCH_SIZE} to {MAX_BATCH_SIZE}",
                self.max_size
            );
            issues.add_error(key.join("max_size"), message);
        }
        if let Some(topic) = &self.topic {
            issues.ok_or_record(key.join("topic"), check_topic(topic));
        }
    }
}

#[derive(Debug, thiserror::Error)]
#[error("the topic must have 1 to {MAX_SUBJECT_BYTES} bytes, with no wildcard or template")]
struct InvalidTopic;

fn check_topic(topic: &str) -> Result<(), InvalidTopic> {
    let is_invalid = |c: char| "+#*>{}".contains(c) || c.is_control();
    if topic.is_empty() || topic.len() > MAX_SUBJECT_BYTES || topic.contains(is_invalid) {
        return Err(InvalidTopic);
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn list_invalid_keys(text: &str, keeps_state: bool) -> Vec<String> {
        let settings: UplinkSettings = toml::from_str(text).unwrap();
        let capabilities = OutputCapabilities {
            is_key_value: keeps_state,
            ..OutputCapabilities::default()
        };
        let mut issues = ConfigIssues::default();
        settings.check(&ConfigPath::default(), &capabilities, &mut issues);
        issues.0.iter().map(|issue| issue.key.to_string()).collect()
    }

    #[test]
    fn settings_that_could_never_work_are_refused_at_their_keys() {
        let text = "rate_limit = 0\ngap_topic = 'a/#'\n\
                    batch = { max_events = 0, max_size = 5, topic = '' }";
        assert_eq!(
            list_invalid_keys(text, false).join(" "),
            "rate_limit gap_topic batch.max_events batch.max_size batch.topic"
        );
        assert!(list_invalid_keys("batch = {}\ngap_topic = ''", false).is_empty());
        assert_eq!(list_invalid_keys("batch = {}", true), ["batch"]);
    }
}
