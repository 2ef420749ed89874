//! `tagferry profiles`.

use std::io::{self, Write};

use anyhow::Context;
use clap::Args;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use super::terminal::format_table;
use crate::model::format_suggestion;
use crate::registry::CONNECTOR_TYPES;

#[derive(Args)]
pub(super) struct ProfilesArgs {
    /// Show the points of this profile.
    name: Option<String>,
    /// Print JSON, with every point of each profile.
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Profile {
    name: &'static str,
    /// The `type` of the inputs that can use it.
    #[serde(rename = "type")]
    type_name: &'static str,
    #[serde(flatten)]
    contents: ProfileContents,
}

#[derive(Serialize, Deserialize)]
struct ProfileContents {
    #[serde(default)]
    description: String,
    #[serde(default)]
    points: Vec<Map<String, Value>>,
    /// The keys that the profile sets for the whole device.
    #[serde(flatten)]
    device_keys: Map<String, Value>,
}

pub(super) fn run(arguments: &ProfilesArgs) -> anyhow::Result<()> {
    let mut profiles = load_profiles()?;
    if let Some(name) = &arguments.name {
        let suggestion = format_suggestion(name, profiles.iter().map(|profile| profile.name));
        profiles.retain(|profile| profile.name == name);
        anyhow::ensure!(
            !profiles.is_empty(),
            "there is no built-in profile `{name}`; {suggestion}"
        );
    }
    let text = if arguments.json {
        format!("{:#}", json!({ "profiles": profiles }))
    } else if arguments.name.is_some() {
        profiles.iter().map(format_profile).collect()
    } else {
        format_profile_list(&profiles)
    };
    Ok(writeln!(io::stdout(), "{}", text.trim_end())?)
}

fn load_profiles() -> anyhow::Result<Vec<Profile>> {
    let mut profiles = Vec::new();
    for connector_type in CONNECTOR_TYPES {
        let driver = connector_type.point_driver();
        for &(name, text) in driver.map_or_default(|driver| driver.built_in_profiles) {
            profiles.push(Profile {
                name,
                type_name: connector_type.name,
                contents: toml::from_str(text).with_context(|| format!("in profile `{name}`"))?,
            });
        }
    }
    Ok(profiles)
}

fn format_profile_list(profiles: &[Profile]) -> String {
    let rows = profiles.iter().map(|profile| {
        [
            profile.name.to_owned(),
            profile.type_name.to_owned(),
            profile.contents.points.len().to_string(),
            profile.contents.description.clone(),
        ]
    });
    let table = format_table(["PROFILE", "TYPE", "POINTS", "DESCRIPTION"], rows);
    format!("{table}`tagferry profiles NAME` lists the points of a profile.")
}

fn format_profile(profile: &Profile) -> String {
    const COLUMN_KEYS: [&str; 2] = ["name", "units"];
    let ProfileContents {
        description,
        points,
        device_keys,
    } = &profile.contents;
    let rows = points.iter().map(|point| {
        let [name, units] = COLUMN_KEYS.map(|key| point.get(key).and_then(Value::as_str));
        let other_keys = point
            .iter()
            .filter(|(key, _)| !COLUMN_KEYS.contains(&&***key));
        [
            name.unwrap_or_default().to_owned(),
            units.unwrap_or_default().to_owned(),
            format_keys(other_keys),
        ]
    });
    let table = format_table(["POINT", "UNITS", "SETTINGS"], rows);
    let Profile {
        name, type_name, ..
    } = profile;
    let heading = format!(
        "{name} ({type_name}): {description}\n{}",
        format_keys(device_keys.iter())
    );
    format!("{}\n\n{table}", heading.trim_end())
}

/// Formats keys as in an inline table of the config.
fn format_keys<'a>(keys: impl Iterator<Item = (&'a String, &'a Value)>) -> String {
    let pairs = keys.filter_map(|(key, value)| {
        let value = toml::Value::try_from(value).ok()?;
        Some(format!("{key} = {value}"))
    });
    Vec::from_iter(pairs).join(", ")
}
