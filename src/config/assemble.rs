//! Builds a validated config from a parsed document, section by section.

use std::collections::{BTreeMap, BTreeSet};

use indexmap::IndexMap;
use serde::de::DeserializeOwned;
use toml::de::DeTable;

use super::alarms::{compile_alarms, warn_if_unrouted};
use super::budget::OtherCosts;
use super::command_sources::check_command_sources;
use super::connector_builder::ConnectorBuilder;
use super::error::ConfigError;
use super::exclusive::check_exclusive_resources;
use super::load_cost::LoadCost;
use super::local::is_name_char;
use super::profiles::{check_unused_profiles, list_profile_names};
use super::session_claims::resolve_session_claims;
use super::snapshot::check_input_references;
use super::storage_names::check_storage_names;
use super::{
    ALARM_SOURCE, AUDIT_SOURCE, GatewaySettings, MemoryBudget, Report, ValidatedConfig,
    ValidatedInput, ValidatedOta, ValidatedOutput, ValidatedServer,
};
use crate::connector::{AcceptedMessages, ConfigTable, ConnectorType, InputCapabilities};
use crate::model::topic::TopicSyntax;
use crate::model::{ConfigIssues, ConfigPath, References};
use crate::points::alarm::list_matches;
use crate::route::{self, Router, Topology};

const MAX_NAME_BYTES: usize = 64;
pub(super) const NAME_RULE: &str = "a name needs 1 to 64 letters, digits, `-` and `_`";
const SECTIONS: &[&str] = &[
    "gateway",
    "web",
    "ota",
    "connections",
    "profiles",
    "inputs",
    "outputs",
    "servers",
    "routes",
    "alarms",
];

pub(super) fn assemble_config<'toml>(
    connector_types: &'static [ConnectorType],
    document: &'toml DeTable<'toml>,
    gateway: GatewaySettings,
    profiles: &BTreeMap<String, ConfigTable<'toml>>,
    has_truncated_point_lists: bool,
    load_cost: LoadCost,
    issues: &mut ConfigIssues,
) -> Option<ValidatedConfig> {
    let mut root = ConfigTable::new(ConfigPath::default(), document);
    root.allow_keys(SECTIONS);
    let ota = get_child_table(&root, "ota", issues)
        .and_then(|section| ValidatedOta::from_table(connector_types, section, issues));
    root.report_unknown_keys(issues);
    let web = parse_section(document, "web", issues);

    let connections = list_named_tables(document, "connections", issues)
        .into_iter()
        .collect();
    let builder = ConnectorBuilder {
        connector_types,
        gateway: &gateway,
        connections: &connections,
        profiles,
    };
    for connection in connections.values() {
        builder.check_connection(connection.clone(), issues);
    }
    let mut inputs: Vec<_> = list_named_tables(document, "inputs", issues)
        .into_iter()
        .map(|(name, section)| (builder.build_input(&name, section, issues), name))
        .collect();
    let built_inputs = inputs.iter().filter(|(input, _)| input.is_some());
    let used_profiles = built_inputs
        .flat_map(|(_, name)| list_profile_names(document, name))
        .collect();
    check_unused_profiles(connector_types, profiles, &used_profiles, issues);
    let mut outputs: Vec<_> = list_named_tables(document, "outputs", issues)
        .into_iter()
        .map(|(name, section)| (builder.build_output(&name, section, issues), name))
        .collect();
    resolve_session_claims(
        ota.as_ref(),
        inputs.iter_mut().filter_map(|(input, _)| input.as_mut()),
        outputs.iter_mut().filter_map(|(output, _)| output.as_mut()),
        issues,
    );
    let servers: Vec<_> = list_named_tables(document, "servers", issues)
        .into_iter()
        .map(|(name, section)| builder.build_server(&name, section, issues))
        .collect();
    let routes: Vec<_> = list_named_tables(document, "routes", issues)
        .into_iter()
        .map(|(name, section)| Some((name, section.parse(issues)?)))
        .collect();

    // A connector with errors is still part of the topology, so that its routes are validated and
    // do not report it as unknown.
    let mut topology = build_topology(&gateway, &inputs, &outputs);
    let snapshot = check_input_references(&inputs, &topology, has_truncated_point_lists, issues);
    let alarm_sections = list_named_tables(document, "alarms", issues);
    let alarms = compile_alarms(alarm_sections, &snapshot, issues);
    for server in servers.iter().flatten() {
        server.connector.check_references(&snapshot, issues);
    }
    let routes: IndexMap<_, _> = routes.into_iter().collect::<Option<_>>()?;
    warn_if_unrouted(&alarms.rules, routes.values(), issues);
    let alarm_inputs =
        BTreeSet::from_iter(list_matches(&alarms.rules, &snapshot.points).map(|it| it.input));
    for source in &mut topology.inputs {
        source.has_point_readers = alarm_inputs.contains(source.name.as_str())
            || is_read_by_connector(&source.name, &inputs, &servers);
    }
    let router = Router::compile(&routes, &topology, issues);
    let inputs: Vec<_> = inputs
        .into_iter()
        .map(|(validated, _)| validated)
        .collect::<Option<_>>()?;
    let outputs: Vec<_> = outputs
        .into_iter()
        .map(|(validated, _)| validated)
        .collect::<Option<_>>()?;
    let servers: Vec<_> = servers.into_iter().collect::<Option<_>>()?;
    check_storage_names(&inputs, &outputs, &routes, issues);
    check_exclusive_resources(
        "outputs",
        &outputs,
        |it| it.list_exclusive_resources(),
        issues,
    );
    check_exclusive_resources(
        "servers",
        &servers,
        |it| it.list_exclusive_resources(),
        issues,
    );
    if let Some(router) = &router {
        check_command_sources(&inputs, router, issues);
    }
    let budget = MemoryBudget::allocate(
        &gateway,
        &inputs,
        &outputs,
        &servers,
        router.as_ref(),
        OtherCosts {
            alarm_bytes: alarms.memory_bytes,
            allows_updates: ota.as_ref().is_some_and(|ota| ota.settings.allow_updates),
            load: load_cost,
        },
    );
    Some(ValidatedConfig {
        connector_types,
        budget,
        router: router?.into(),
        gateway,
        web,
        ota,
        inputs,
        outputs,
        servers,
        routes,
        alarms: alarms.rules,
        topology,
        references: References::default(),
        pushed_files: Default::default(),
        warnings: Report::default(),
        skipped_profiles: Default::default(),
    })
}

/// Whether an enabled server, or another enabled input, reads a point of the input `input_name`.
fn is_read_by_connector(
    input_name: &str,
    inputs: &[(Option<ValidatedInput>, String)],
    servers: &[Option<ValidatedServer>],
) -> bool {
    let mut inputs = inputs.iter().filter_map(|(input, _)| input.as_ref());
    let mut servers = servers.iter().flatten();
    inputs.any(|it| it.enabled && it.name != input_name && it.connector.reads_input(input_name))
        || servers.any(|it| it.enabled && it.connector.serves_input(input_name))
}

fn build_topology(
    gateway: &GatewaySettings,
    inputs: &[(Option<ValidatedInput>, String)],
    outputs: &[(Option<ValidatedOutput>, String)],
) -> Topology {
    let create_capabilities = |ingress, accepts| InputCapabilities {
        ingress,
        topic_syntax: TopicSyntax::Mqtt,
        accepts,
        has_reply_addresses: accepts == AcceptedMessages::Messages,
        endpoints: Vec::new(),
        filters: Vec::new(),
        base_memory_bytes: 0,
        message_copies: 0,
    };
    let sources = inputs.iter().map(|(validated, name)| route::Source {
        name: name.clone(),
        enabled: validated
            .as_ref()
            .is_some_and(|validated| validated.enabled),
        capabilities: validated
            .as_ref()
            .map(|validated| validated.connector.capabilities())
            .unwrap_or_else(|| create_capabilities("", AcceptedMessages::Messages)),
        topic_prefix: validated
            .as_ref()
            .and_then(|validated| validated.settings.topic_prefix.clone()),
        has_point_readers: false,
    });
    let built_in_sources = [(ALARM_SOURCE, "alarm"), (AUDIT_SOURCE, "audit")];
    let built_in_sources = built_in_sources.map(|(name, ingress)| route::Source {
        name: name.to_owned(),
        enabled: true,
        capabilities: create_capabilities(ingress, AcceptedMessages::Replies),
        topic_prefix: None,
        has_point_readers: false,
    });
    let destinations = outputs.iter().map(|(validated, name)| route::Destination {
        name: name.clone(),
        enabled: validated
            .as_ref()
            .is_some_and(|validated| validated.enabled),
        is_live_first: validated
            .as_ref()
            .is_some_and(|validated| validated.settings.0.queue.live_first),
        capabilities: validated
            .as_ref()
            .map(|validated| validated.connector.capabilities())
            .unwrap_or_default(),
    });
    Topology {
        gateway: serde_json::json!({ "id": gateway.id, "vars": gateway.vars }),
        inputs: sources.chain(built_in_sources).collect(),
        outputs: destinations.collect(),
    }
}

/// Returns the table `name` in `parent`, or `None` if it is absent or not a table.
fn get_child_table<'toml>(
    parent: &ConfigTable<'toml>,
    name: &str,
    issues: &mut ConfigIssues,
) -> Option<ConfigTable<'toml>> {
    let key = parent.path().join(name);
    let table = parent
        .table()
        .get(name)?
        .get_ref()
        .as_table()
        .ok_or_else(|| ConfigError::NotTable { key: key.clone() });
    Some(ConfigTable::new(
        key.clone(),
        issues.ok_or_record(key, table)?,
    ))
}

/// Parses a section such as `[web]`. After an error it returns the defaults, so that validation can
/// continue.
pub(super) fn parse_section<T: DeserializeOwned + Default>(
    document: &DeTable<'_>,
    name: &str,
    issues: &mut ConfigIssues,
) -> T {
    get_child_table(
        &ConfigTable::new(ConfigPath::default(), document),
        name,
        issues,
    )
    .and_then(|section| section.parse(issues))
    .unwrap_or_default()
}

pub(super) fn is_valid_name(name: &str) -> bool {
    !name.is_empty() && name.len() <= MAX_NAME_BYTES && name.chars().all(is_name_char)
}

/// The sections of a group such as `[inputs.NAME]`, in the document's order.
pub(super) fn list_named_tables<'toml>(
    document: &'toml DeTable<'toml>,
    group: &str,
    issues: &mut ConfigIssues,
) -> Vec<(String, ConfigTable<'toml>)> {
    let Some(group) = get_child_table(
        &ConfigTable::new(ConfigPath::default(), document),
        group,
        issues,
    ) else {
        return Vec::new();
    };
    let names = group.table().keys().map(|name| name.get_ref().as_ref());
    names
        .filter_map(|name: &str| {
            if !is_valid_name(name) {
                issues.add_error(group.path().join(name), NAME_RULE);
            }
            Some((name.to_owned(), get_child_table(&group, name, issues)?))
        })
        .collect()
}
