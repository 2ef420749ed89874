//! Replaces point lists with placeholders while the rest of a config is parsed, and restores them
//! afterwards.

use serde_json::Value;

use crate::util::token;

/// Replaces a point list that the client did not request. In a PUT, it keeps the list unchanged.
pub(crate) const OMITTED_LIST: &str = "unchanged";

/// The texts that placeholders replace.
pub(super) struct Placeholders {
    prefix: String,
    texts: Vec<String>,
}

impl Placeholders {
    pub(super) fn new() -> Self {
        Self {
            prefix: token::generate_token(),
            texts: Vec::new(),
        }
    }

    /// Stores `text` and returns its placeholder, which is written the same in TOML and in JSON.
    pub(crate) fn insert_text(&mut self, text: String) -> Value {
        self.texts.push(text);
        format!("{}{}", self.prefix, self.texts.len() - 1).into()
    }

    /// Replaces the placeholders in TOML or JSON with their texts.
    pub(crate) fn expand_text(&self, reduced_text: &str) -> String {
        let opening = format!("\"{}", self.prefix);
        let mut pieces = reduced_text.split(&opening);
        let mut text = String::with_capacity(
            reduced_text.len() + self.texts.iter().map(String::len).sum::<usize>(),
        );
        text.extend(pieces.next());
        for (index, rest) in pieces.filter_map(|piece| piece.split_once('"')) {
            text.extend(
                index
                    .parse()
                    .ok()
                    .and_then(|index: usize| self.texts.get(index))
                    .map(String::as_str),
            );
            text.push_str(rest);
        }
        text
    }
}
