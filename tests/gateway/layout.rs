//! Checks the layering and size rules of the source tree.

use std::fs;
use std::path::Path;

use tagferry::registry::CONNECTOR_TYPES;

/// A module imports only from layers that are listed before its own.
const LAYERS: &[&[&str]] = &[
    &["model"],
    &["util", "net", "expr"],
    &["store"],
    &["points"],
    &["connector"],
    &["connectors", "delivery", "route"],
    &["registry"],
    &["config"],
    &["runtime", "simulator"],
    &["control"],
    &["ota", "web"],
    &["cli"],
    &["allocator", "lib", "main"],
];

/// Each library, and the only path that may use it.
const LIBRARY_PATHS: &[(&str, &str)] = &[
    ("actix", "runtime/"),
    ("actix_web", "web/"),
    ("anyhow", "cli/"),
    ("async_nats", "connectors/nats/"),
    ("cel", "expr/"),
    ("gtmpl_ng", "route/"),
    ("hyper", "connectors/http/"),
    ("rumqttc", "connectors/mqtt/"),
    ("sled", "store/"),
    ("tokio_modbus", "connectors/modbus/"),
];

/// The paths that may name a specific connector.
const CONNECTOR_PATHS: &[&str] = &["connectors/", "registry.rs", "cli/"];
/// These type names are also a URL scheme and an API resource, so a literal proves nothing.
const AMBIGUOUS_TYPE_NAMES: &[&str] = &["http", "state"];
const MAX_LINE_COUNT: usize = 350;

struct SourceFile {
    /// Relative to `src`.
    path: String,
    line_count: usize,
    /// The text without comment lines.
    code: String,
}

/// Reads every Rust and JavaScript file under `src`.
fn read_source_files() -> Vec<SourceFile> {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    let (mut pending, mut files) = (vec![root.clone()], Vec::new());
    while let Some(path) = pending.pop() {
        if path.is_dir() {
            pending.extend(
                fs::read_dir(path)
                    .unwrap()
                    .map(|entry| entry.unwrap().path()),
            );
        } else if path
            .extension()
            .is_some_and(|extension| extension == "rs" || extension == "js")
        {
            let text = fs::read_to_string(&path).unwrap();
            let is_code = |line: &&str| {
                !["//", "/*", "* "]
                    .iter()
                    .any(|start| line.trim_start().starts_with(start))
            };
            files.push(SourceFile {
                path: path.strip_prefix(&root).unwrap().display().to_string(),
                line_count: text.lines().count(),
                code: text.lines().filter(is_code).collect(),
            });
        }
    }
    assert!(files.iter().any(|file| file.path == "lib.rs"));
    files
}

fn is_identifier_character(character: char) -> bool {
    character.is_alphanumeric() || character == '_'
}

/// Returns the names that follow `prefix` in a path, as `a` and `b` do in `prefix::{a, b::c}`.
fn list_imports<'a>(code: &'a str, prefix: &'a str) -> impl Iterator<Item = &'a str> {
    code.split(prefix).skip(1).flat_map(|path| {
        let group = path
            .strip_prefix('{')
            .and_then(|group| group.split(';').next());
        let paths = group.map_or(vec![path], |group| group.split(',').collect());
        paths.into_iter().filter_map(|path| {
            path.trim_start()
                .split(|character| !is_identifier_character(character))
                .next()
        })
    })
}

/// Returns the first reference to a specific connector: its module, its type name as a string
/// literal, or any mention of a point driver.
fn find_connector_reference(code: &str) -> Option<&'static str> {
    if code.contains("connectors::") {
        return Some("connectors::");
    }
    let lowercase_code = code.to_lowercase();
    CONNECTOR_TYPES
        .iter()
        .filter(|connector_type| !AMBIGUOUS_TYPE_NAMES.contains(&connector_type.name))
        .find(|connector_type| {
            let name = connector_type.name;
            let is_point_driver = connector_type.point_driver().is_some();
            ['"', '\'']
                .iter()
                .any(|quote| code.contains(&format!("{quote}{name}{quote}")))
                || (is_point_driver && lowercase_code.contains(name))
        })
        .map(|connector_type| connector_type.name)
}

#[test]
fn a_module_imports_only_from_lower_layers() {
    let find_layer = |module: &str| LAYERS.iter().position(|layer| layer.contains(&module));
    for SourceFile { path, code, .. } in read_source_files() {
        let module = path.split(['/', '.']).next().unwrap();
        assert!(find_layer(module).is_some(), "add `{module}` to LAYERS");
        for import in list_imports(&code, "crate::").filter(|import| *import != module) {
            assert!(
                find_layer(import) < find_layer(module),
                "{path} imports `{import}`"
            );
        }
    }
}

#[test]
fn each_library_is_used_under_one_path() {
    for SourceFile { path, code, .. } in read_source_files() {
        for (library, allowed_path) in LIBRARY_PATHS {
            let is_used = code
                .match_indices(&format!("{library}::"))
                .any(|(index, _)| {
                    !code[..index].ends_with(|last| is_identifier_character(last) || last == ':')
                });
            assert!(
                path.starts_with(allowed_path) || !is_used,
                "{path} uses `{library}`"
            );
        }
    }
}

#[test]
fn shared_code_names_no_connector() {
    for SourceFile { path, code, .. } in read_source_files() {
        let is_exempt = CONNECTOR_PATHS
            .iter()
            .any(|prefix| path.starts_with(prefix));
        if !is_exempt && !path.contains("/tests") {
            let (production_code, _) = code
                .split_once("#[cfg(test)]mod tests {")
                .unwrap_or((&code, ""));
            assert_eq!(find_connector_reference(production_code), None, "in {path}");
        }
    }
}

#[test]
fn each_form_of_connector_reference_is_detected() {
    for (code, expected) in [
        ("use crate::connectors::http;", "connectors::"),
        (r#"if input.kind == "nats" {"#, "nats"),
        ("if (type === 'mqtt-listener') {", "mqtt-listener"),
        ("fn read_modbus_values() {", "modbus"),
    ] {
        assert_eq!(find_connector_reference(code), Some(expected));
    }
}

#[test]
fn a_connector_imports_no_other_connector() {
    for SourceFile { path, code, .. } in read_source_files() {
        if let Some(own_path) = path.strip_prefix("connectors/") {
            for import in list_imports(&code, "crate::connectors::") {
                assert!(own_path.starts_with(import), "{path} imports `{import}`");
            }
        }
    }
}

#[test]
fn no_source_file_exceeds_the_line_limit() {
    for SourceFile {
        path, line_count, ..
    } in read_source_files()
    {
        assert!(
            line_count <= MAX_LINE_COUNT,
            "{path} has {line_count} lines"
        );
    }
}
