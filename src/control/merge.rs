//! Updates a TOML table to equal a JSON object, changing only the values that differ.

use std::collections::HashMap;

use serde_json::{Map, Value as Json};
use toml_edit::{Array, ArrayOfTables, InlineTable, Item, RawString, Table, TableLike, Value};

pub(super) type Object = Map<String, Json>;

pub(crate) fn merge_table(table: &mut dyn TableLike, new: &Object) {
    let is_removed = |key: &&str| new.get(*key).is_none_or(Json::is_null);
    let removed_keys: Vec<String> = table
        .iter()
        .map(|(key, _)| key)
        .filter(is_removed)
        .map(Into::into)
        .collect();
    for key in removed_keys {
        table.remove(&key);
    }
    for (key, value) in iter_non_null(new) {
        match table.get_mut(key) {
            Some(item) => merge_item(item, value),
            None => drop(table.insert(key, build_item(value))),
        }
    }
}

fn iter_non_null(object: &Object) -> impl Iterator<Item = (&String, &Json)> {
    object.iter().filter(|(_, value)| !value.is_null())
}

pub(crate) fn merge_item(item: &mut Item, new: &Json) {
    match (item, new) {
        (Item::Table(table), Json::Object(new)) => merge_table(table, new),
        (Item::ArrayOfTables(tables), Json::Array(new)) if is_list_of_tables(new) => {
            merge_tables(tables, new)
        }
        (Item::Value(value), new) => merge_value(value, new),
        (item, new) => *item = build_item(new),
    }
}

fn merge_value(value: &mut Value, new: &Json) {
    match (value, new) {
        (Value::InlineTable(table), Json::Object(new)) => {
            let last_key = |table: &InlineTable| table.iter().last().map(|(key, _)| key.to_owned());
            let last = last_key(table);
            merge_table(table, new);
            // The space before the closing brace belongs to the last value.
            if last != last_key(table) && !table.to_string().trim().contains('\n') {
                table.fmt();
            }
        }
        (Value::Array(list), Json::Array(new)) => merge_list(list, new),
        (value, new) if is_equal(value, new) => {}
        (value, new) => {
            let decor = value.decor().clone();
            *value = build_value(new);
            *value.decor_mut() = decor;
        }
    }
}

/// A browser serializes 1.0 as 1, and rounds integers above 2^53.
fn is_equal(value: &Value, new: &Json) -> bool {
    match (value, new) {
        (Value::String(old), Json::String(new)) => old.value() == new,
        (Value::Boolean(old), Json::Bool(new)) => old.value() == new,
        (Value::Float(old), Json::Number(new)) => Some(*old.value()) == new.as_f64(),
        (Value::Integer(old), Json::Number(new)) => {
            Some(*old.value()) == new.as_i64()
                || (*old.value() as f64).to_string() == new.to_string()
        }
        _ => false,
    }
}

/// Returns the old element that corresponds to each new one: that with the same name or text, or
/// else the one at the same index if it is unmatched.
fn match_elements<T>(
    old: Vec<T>,
    new: &[Json],
    name: impl Fn(&T) -> Option<&str>,
) -> Vec<Option<T>> {
    let indices: HashMap<String, usize> = old
        .iter()
        .enumerate()
        .filter_map(|(index, old)| Some((name(old)?.to_owned(), index)))
        .collect();
    let mut old: Vec<Option<T>> = old.into_iter().map(Some).collect();
    let mut paired: Vec<Option<T>> = new
        .iter()
        .map(|new| old[*indices.get(new.get("name").unwrap_or(new).as_str()?)?].take())
        .collect();
    for (paired, old) in paired.iter_mut().zip(old) {
        *paired = paired.take().or(old);
    }
    paired
}

fn merge_tables(tables: &mut ArrayOfTables, new: &[Json]) {
    // The document orders tables by position, so the existing positions are reused in order.
    let positions: Vec<_> = tables.iter().map(Table::position).collect();
    let mut positions = positions.into_iter();
    let old = std::mem::take(tables).into_iter().collect();
    let paired = match_elements(old, new, |table: &Table| table.get("name")?.as_str());
    for (old, new) in paired
        .into_iter()
        .zip(new.iter().filter_map(Json::as_object))
    {
        let mut table = old.unwrap_or_default();
        merge_table(&mut table, new);
        set_table_position(&mut table, positions.next().flatten());
        tables.push(table);
    }
}

/// Puts `table` at `position` in its document, with its subtables directly after it.
pub(crate) fn set_table_position(table: &mut Table, position: Option<isize>) {
    table.set_position(position);
    for (_, item) in table.iter_mut() {
        match item {
            Item::Table(table) => set_table_position(table, None),
            Item::ArrayOfTables(tables) => tables
                .iter_mut()
                .for_each(|table| set_table_position(table, None)),
            _ => {}
        }
    }
}

/// One element of a list, with the comment after it on its line.
struct Element {
    value: Value,
    trailing_comment: String,
}

pub(crate) fn get_raw_text(raw: Option<&RawString>) -> &str {
    raw.and_then(RawString::as_str).unwrap_or("")
}

/// Splits a list into elements with their trailing comments, which the parser attaches to the next
/// token. Also returns the rest of the opening bracket's line, and the text before the closing
/// bracket.
fn split_list(list: &mut Array) -> (String, Vec<Element>, String) {
    let split = |whitespace: &str| {
        let (trailing_comment, rest) = whitespace.split_at(whitespace.find('\n').unwrap_or(0));
        (trailing_comment.to_owned(), rest.to_owned())
    };
    let mut end = get_raw_text(Some(list.trailing())).to_owned();
    let mut values: Vec<Value> = list.iter().cloned().collect();
    if let Some(last) = values.last_mut().filter(|_| !list.trailing_comma()) {
        end.insert_str(0, get_raw_text(last.decor().suffix()));
        last.decor_mut().set_suffix("");
    }
    list.clear();
    let (mut trailing_comment, end) = split(&end);
    let mut elements = Vec::new();
    for mut value in values.into_iter().rev() {
        let (previous_comment, prefix) = split(get_raw_text(value.decor().prefix()));
        value.decor_mut().set_prefix(prefix);
        let trailing_comment = std::mem::replace(&mut trailing_comment, previous_comment);
        elements.push(Element {
            value,
            trailing_comment,
        });
    }
    elements.reverse();
    (trailing_comment, elements, end)
}

fn merge_list(list: &mut Array, new: &[Json]) {
    if list.is_empty() && is_list_of_tables(new) && get_raw_text(Some(list.trailing())).is_empty() {
        list.set_trailing("\n");
        list.set_trailing_comma(true);
    }
    let (mut trailing_comment, old, end) = split_list(list);
    let indent = old
        .iter()
        .map(|it| get_raw_text(it.value.decor().prefix()))
        .find_map(|prefix| Some(prefix[prefix.rfind('\n')?..].to_owned()))
        .unwrap_or_else(|| if end.contains('\n') { "\n  " } else { " " }.to_owned());
    let paired = match_elements(old, new, |old: &Element| match &old.value {
        Value::InlineTable(table) => table.get("name")?.as_str(),
        value => value.as_str(),
    });
    for (old, new) in paired.into_iter().zip(new) {
        let mut element = old.unwrap_or_else(|| Element {
            value: build_value(new).decorated(&*indent, ""),
            trailing_comment: String::new(),
        });
        merge_value(&mut element.value, new);
        let prefix = match get_raw_text(element.value.decor().prefix()) {
            // `[1, 2]` has no space after its bracket, and `[ 1, 2 ]` has.
            " " if list.is_empty() && end.is_empty() => "",
            prefix => prefix,
        };
        let prefix = join_after_comment(&trailing_comment, prefix);
        element.value.decor_mut().set_prefix(prefix);
        list.push_formatted(element.value);
        trailing_comment = element.trailing_comment;
    }
    list.set_trailing(join_after_comment(&trailing_comment, &end));
}

/// A comment must be followed by a line break.
fn join_after_comment(trailing_comment: &str, whitespace: &str) -> String {
    let needs_break = trailing_comment.contains('#') && !whitespace.starts_with('\n');
    format!(
        "{trailing_comment}{}{whitespace}",
        if needs_break { "\n" } else { "" }
    )
}

fn is_list_of_tables(list: &[Json]) -> bool {
    !list.is_empty() && list.iter().all(Json::is_object)
}

/// An object gets a `[header]` of its own if it holds tables, and stays on one line otherwise.
fn build_item(new: &Json) -> Item {
    let is_nested = |value: &Json| {
        value.is_object() || value.as_array().is_some_and(|it| is_list_of_tables(it))
    };
    match new {
        Json::Object(object) if object.values().any(is_nested) => {
            let mut table = Table::new();
            table.set_implicit(true);
            merge_table(&mut table, object);
            Item::Table(table)
        }
        new => Item::Value(build_value(new)),
    }
}

fn build_value(new: &Json) -> Value {
    match new {
        Json::Null => "".into(),
        Json::Bool(flag) => (*flag).into(),
        Json::String(text) => text.into(),
        Json::Number(number) => number
            .as_i64()
            .map(Value::from)
            .unwrap_or_else(|| number.as_f64().unwrap_or_default().into()),
        Json::Object(object) => Value::InlineTable(
            iter_non_null(object)
                .map(|(key, value)| (key, build_value(value)))
                .collect(),
        ),
        Json::Array(items) => {
            let mut list: Array = items.iter().map(build_value).collect();
            if is_list_of_tables(items) {
                list.iter_mut()
                    .for_each(|item| item.decor_mut().set_prefix("\n  "));
                list.set_trailing("\n");
                list.set_trailing_comma(true);
            }
            list.into()
        }
    }
}
