//! MQTT topics and NATS subjects: wildcard matching, filter validation and sanitizing.

use std::borrow::Cow;

/// A NATS server closes the connection on a protocol line over 4,096 bytes.
pub const MAX_SUBJECT_BYTES: usize = 2048;
pub const MAX_TOPIC_BYTES: usize = u16::MAX as usize;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum TopicSyntax {
    Mqtt,
    Nats,
}

/// An invalid subscription filter.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum FilterError {
    #[error(
        "a filter needs 1 to {max_bytes} bytes of printable text; `{multi_level}` matches everything"
    )]
    InvalidText {
        max_bytes: usize,
        multi_level: &'static str,
    },
    #[error(
        "`{multi_level}` must come last in `{filter}`; use `{single_level}` for a single level"
    )]
    WildcardNotLast {
        filter: String,
        single_level: &'static str,
        multi_level: &'static str,
    },
    #[error(
        "a wildcard must fill a whole level of `{filter}`, as in `a{separator}{single_level}{separator}c`"
    )]
    PartialWildcard {
        filter: String,
        separator: char,
        single_level: &'static str,
    },
    #[error("`{filter}` has an empty level or a space, which no NATS subject has")]
    InvalidLevel { filter: String },
}

impl TopicSyntax {
    pub const ALL: [Self; 2] = [Self::Mqtt, Self::Nats];

    /// The level separator, the single-level wildcard and the multi-level wildcard.
    fn get_tokens(self) -> (char, &'static str, &'static str) {
        match self {
            Self::Mqtt => ('/', "+", "#"),
            Self::Nats => ('.', "*", ">"),
        }
    }

    pub fn separator(self) -> char {
        self.get_tokens().0
    }

    /// The outgoing header that carries the subject as received, if this syntax has one.
    pub fn subject_header(self) -> Option<&'static str> {
        match self {
            Self::Mqtt => None,
            Self::Nats => Some("x-nats-subject"),
        }
    }

    pub fn matches(self, filter: &str, subject: &str) -> bool {
        let (separator, single_level, multi_level) = self.get_tokens();
        // MQTT 4.7.2: a leading wildcard does not match topics that start with `$`.
        if self == Self::Mqtt && subject.starts_with('$') && filter.starts_with(['+', '#']) {
            return false;
        }
        let mut levels = subject.split(separator);
        for filter_level in filter.split(separator) {
            match levels.next() {
                // `a/#` matches `a`, but `a.>` does not.
                level if filter_level == multi_level => {
                    return self == Self::Mqtt || level.is_some();
                }
                Some(level) if filter_level == single_level || filter_level == level => {}
                _ => return false,
            }
        }
        levels.next().is_none()
    }

    /// Validates a subscription filter.
    pub fn check_filter(self, filter: &str) -> Result<(), FilterError> {
        let (separator, single_level, multi_level) = self.get_tokens();
        let max_bytes = match self {
            Self::Mqtt => MAX_TOPIC_BYTES,
            Self::Nats => MAX_SUBJECT_BYTES,
        };
        if filter.is_empty() || filter.len() > max_bytes || filter.contains(char::is_control) {
            return Err(FilterError::InvalidText {
                max_bytes,
                multi_level,
            });
        }
        let mut levels = filter.split(separator).peekable();
        while let Some(level) = levels.next() {
            if level == multi_level && levels.peek().is_some() {
                return Err(FilterError::WildcardNotLast {
                    filter: filter.into(),
                    single_level,
                    multi_level,
                });
            }
            if level != single_level
                && level != multi_level
                && (level.contains(single_level) || level.contains(multi_level))
            {
                return Err(FilterError::PartialWildcard {
                    filter: filter.into(),
                    separator,
                    single_level,
                });
            }
            if self == Self::Nats && (level.is_empty() || level.contains(char::is_whitespace)) {
                return Err(FilterError::InvalidLevel {
                    filter: filter.into(),
                });
            }
        }
        Ok(())
    }

    /// Converts `topic` to a name that is valid to publish on, replacing reserved and forbidden
    /// characters with `_`. The caller checks the length.
    pub fn sanitize_topic(self, topic: &str) -> Cow<'_, str> {
        match self {
            Self::Mqtt => sanitize_mqtt_topic(topic),
            Self::Nats => Cow::Owned(convert_to_nats_subject(topic)),
        }
    }
}

fn sanitize_mqtt_topic(topic: &str) -> Cow<'_, str> {
    // Brokers close the connection on control characters and noncharacters (MQTT 1.5.4).
    let is_forbidden = |c: char| {
        matches!(c, '+' | '#' | '\u{fdd0}'..='\u{fdef}')
            || c.is_control()
            || u32::from(c) & 0xfffe == 0xfffe
    };
    if topic.is_empty() {
        Cow::Borrowed("_")
    } else if topic.contains(is_forbidden) {
        Cow::Owned(topic.replace(is_forbidden, "_"))
    } else {
        Cow::Borrowed(topic)
    }
}

fn convert_to_nats_subject(topic: &str) -> String {
    let is_forbidden = |c: char| matches!(c, '*' | '>') || c.is_whitespace() || c.is_control();
    let mut subject = String::with_capacity(topic.len() + 1);
    for level in topic.split(['/', '.']) {
        if level.is_empty() {
            subject.push('_');
        }
        subject.extend(level.chars().map(|c| if is_forbidden(c) { '_' } else { c }));
        subject.push('.');
    }
    subject.pop();
    subject
}

#[cfg(test)]
mod tests {
    use super::TopicSyntax::{Mqtt, Nats};

    #[test]
    fn wildcard_matching_follows_each_protocol() {
        for (topic_syntax, filter, subject, expected) in [
            (Mqtt, "a/#", "a", true),
            (Mqtt, "a/+/c", "a//c", true),
            (Mqtt, "a/+", "a/b/c", false),
            (Mqtt, "#", "$SYS/x", false),
            (Mqtt, "$SYS/#", "$SYS/x", true),
            (Mqtt, "ü/+", "ü/x", true),
            (Nats, "a.>", "a", false),
            (Nats, "a.>", "a.b.c", true),
            (Nats, "a.*", "a.b.c", false),
            (Nats, "a.*.c", "a.b", false),
        ] {
            assert_eq!(topic_syntax.matches(filter, subject), expected, "{filter}");
        }
    }

    #[test]
    fn invalid_filters_are_rejected() {
        for (topic_syntax, filter) in [(Mqtt, "a/#/b"), (Mqtt, "a+"), (Nats, "a..b"), (Nats, "")] {
            assert!(topic_syntax.check_filter(filter).is_err(), "{filter}");
        }
        assert_eq!(Mqtt.check_filter("/a//+/#"), Ok(()));
    }

    #[test]
    fn sanitized_topics_contain_no_wildcards_or_line_breaks() {
        assert_eq!(Nats.sanitize_topic("/a b/*//c.>\r\n"), "_.a_b._._.c.___");
        assert_eq!(Mqtt.sanitize_topic("a b/+/#\0.c"), "a b/_/__.c");
    }
}
