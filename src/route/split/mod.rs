//! `split`: the list whose elements a route handles one by one.

mod element;
mod source_text;

use std::fmt;

use bytes::Bytes;
use serde::de::{Deserializer, IgnoredAny, SeqAccess, Visitor};
use serde_json::Value;
use serde_json::value::RawValue;

pub(super) use self::element::{Element, compute_element_key};
use self::source_text::SourceTextIndex;
use super::context::RouteContext;
use crate::expr::{Datum, EvalError, Expression};

/// The elements that one route may produce for one event, over all the chains that reach it.
pub(super) const MAX_ELEMENTS: usize = 50_000;

#[derive(Debug, thiserror::Error)]
pub(super) enum SplitError {
    #[error(transparent)]
    Expression(#[from] Box<EvalError>),
    #[error("the result is {found}, not a list")]
    NotAList { found: &'static str },
    #[error("the event has {count} elements, and the limit is {MAX_ELEMENTS}")]
    TooManyElements { count: usize },
    #[error(
        "the elements of this event make more than {max_messages} messages; split it at the source"
    )]
    TooManyMessages { max_messages: usize },
    #[error(
        "the elements of this event read more than {max_bytes} bytes of `msg.parent` in total; \
         refer to the nested fields that you need"
    )]
    ParentTooLarge { max_bytes: usize },
    #[error("the results for this event are over their total size limit")]
    OverBudget,
    #[error(
        "the routes no longer produce the elements that failed, so they cannot be told from those \
         that were sent; restore `split` and the routes before this one, or drop the dead letter"
    )]
    ElementsNotFound,
}

/// The elements of a list, each as JSON text.
#[derive(Default)]
pub(super) struct ElementList {
    pub elements: Vec<Bytes>,
    /// The size of the elements that are not slices of the payload.
    pub allocated_bytes: usize,
}

/// Evaluates `expression` to a list. `earlier_count` elements already count against the limit.
pub(super) fn evaluate_list(
    expression: &Expression,
    context: RouteContext<'_>,
    earlier_count: usize,
) -> Result<ElementList, SplitError> {
    let check_count = |count| match earlier_count + count {
        ..=MAX_ELEMENTS => Ok(()),
        count => Err(SplitError::TooManyElements { count }),
    };
    let (mut list, payload) = (ElementList::default(), context.payload.bytes);
    // A list in the payload needs no tree, so the limit on the values of a tree does not apply.
    if let Some(reference) = expression.as_field_reference()
        && let Some(Datum::Json(json)) = context.get(&reference.path)
        && let Ok((elements, count)) =
            serde_json::Deserializer::from_str(json).deserialize_seq(BoundedList)
    {
        check_count(count)?;
        elements
            .into_iter()
            .for_each(|json| list.push(json, payload));
        return Ok(list);
    }
    let values = match expression.evaluate_to_json(&|path| context.get(path))? {
        Value::Array(values) => values,
        other => {
            let found = describe_type(&other);
            return Err(SplitError::NotAList { found });
        }
    };
    check_count(values.len())?;
    let read_references = expression.references().iter();
    let mut index = SourceTextIndex::from_data(
        read_references
            .filter(|reference| !reference.is_presence_test)
            .filter_map(|reference| context.get(&reference.path)),
    );
    for value in values {
        match index.take_text(&value) {
            Some(json) => list.push(json, payload),
            None => list.push(&value.to_string(), payload),
        }
    }
    Ok(list)
}

impl ElementList {
    fn push(&mut self, json: &str, payload: &Bytes) {
        let json = json.as_bytes();
        if payload.as_ptr_range().contains(&json.as_ptr()) {
            self.elements.push(payload.slice_ref(json));
        } else {
            self.allocated_bytes += json.len();
            self.elements.push(Bytes::copy_from_slice(json));
        }
    }
}

fn describe_type(value: &Value) -> &'static str {
    match value {
        Value::Null => "null",
        Value::Bool(_) => "a boolean",
        Value::Number(_) => "a number",
        Value::String(_) => "a string",
        Value::Array(_) => "a list",
        Value::Object(_) => "an object",
    }
}

/// Returns the text of the first [`MAX_ELEMENTS`] elements, and the number of all elements.
struct BoundedList;

impl<'de> Visitor<'de> for BoundedList {
    type Value = (Vec<&'de str>, usize);

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a list")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<Self::Value, A::Error> {
        let mut elements = Vec::new();
        while elements.len() < MAX_ELEMENTS {
            let Some(element) = list.next_element::<&RawValue>()? else {
                let count = elements.len();
                return Ok((elements, count));
            };
            elements.push(element.get());
        }
        let mut count = elements.len();
        while list.next_element::<IgnoredAny>()?.is_some() {
            count += 1;
        }
        Ok((elements, count))
    }
}
