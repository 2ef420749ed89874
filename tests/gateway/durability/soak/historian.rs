//! An OPC UA counter whose changes go to InfluxDB, and to a broker for comparison.

use std::collections::BTreeSet;

use serde_json::Value;

use super::super::Fixture;
use super::workload::{RECONNECT_KEYS, Workload};
use crate::opcua::server::{Server, Stack};
use crate::support::{InfluxDb, MessageLog, Mosquitto, Proxy, wait_for};

pub(super) struct Historian {
    server: Server,
    database: InfluxDb,
    server_link: Proxy,
    database_link: Proxy,
    events: MessageLog,
}

impl Historian {
    pub(super) fn start(broker: &Mosquitto) -> Self {
        let (server, database) = (Server::start(Stack::NodeOpcua), InfluxDb::start());
        Self {
            server_link: Proxy::start(server.port),
            database_link: Proxy::start(database.port),
            events: broker.subscribe("line/#"),
            server,
            database,
        }
    }

    fn list_events(&self) -> Vec<Value> {
        let messages = self.events.to_vec();
        messages.iter().map(|it| it.parse_json()).collect()
    }

    /// Waits for a change from after this call, by the server's clock, and returns its value.
    fn wait_for_new_count(&self) -> u64 {
        let now = chrono::Utc::now();
        let parse_new_count = |event: &Value| {
            let time: chrono::DateTime<chrono::Utc> = event["time"].as_str()?.parse().unwrap();
            event["values"]["count"].as_u64().filter(|_| time > now)
        };
        wait_for("a new value of the counter", || {
            self.list_events().iter().rev().find_map(parse_new_count)
        })
    }
}

impl Workload for Historian {
    fn format_sections(&self) -> String {
        format!(
            "
            [inputs.line]
            type = 'opcua'
            url = 'opc.tcp://127.0.0.1:{}'
            trusted_fingerprints = ['{}']
            timeout = '3s'
            # The checks need the server's times, also after a jump of the gateway's clock.
            max_clock_offset = '1000d'
            {RECONNECT_KEYS}

            [inputs.line.devices.press]
            interval = '500ms'
            sampling_interval = '0s'
            report = 'on_change'
            points = [{{ name = 'count', node = 'nsu=urn:press;s=Counter' }}]

            [outputs.history]
            type = 'influxdb'
            url = 'http://127.0.0.1:{}'
            database = 'site'
            timeout = '3s'
            {RECONNECT_KEYS}

            [routes.history]
            from = ['line']
            to = ['history', 'plant']
            ",
            self.server_link.port,
            self.server.compute_fingerprint(),
            self.database_link.port
        )
    }

    fn list_links(&self) -> Vec<&Proxy> {
        vec![&self.server_link, &self.database_link]
    }

    /// Each run of missing values needs a gap event, and the database must have every other value.
    fn assert_results(&mut self, _fixture: &Fixture) {
        let last_count = self.wait_for_new_count();
        let events = self.list_events();
        let counts = events
            .iter()
            .filter_map(|it| it["values"]["count"].as_u64());
        let counts = BTreeSet::from_iter(counts.filter(|count| *count <= last_count));
        let is_before_gap = |count: &&u64| **count < last_count && !counts.contains(&(*count + 1));
        let gap_starts = Vec::from_iter(counts.iter().filter(is_before_gap));
        let gap_events = events.iter().filter(|event| event["gap"] == true);
        let gap_events = BTreeSet::from_iter(gap_events.map(Value::to_string));
        assert!(
            gap_starts.len() <= gap_events.len(),
            "{gap_starts:?}: {gap_events:?}"
        );

        let stored_counts = wait_for("the last value in the database", || {
            let rows = self.database.query_rows("SELECT \"count\" FROM press");
            let counts = rows.iter().map(|row| row["count"].as_f64().unwrap() as u64);
            Some(BTreeSet::from_iter(
                counts.filter(|count| *count <= last_count),
            ))
            .filter(|counts| counts.contains(&last_count))
        });
        let differences = Vec::from_iter(stored_counts.symmetric_difference(&counts));
        assert_eq!(differences, [&0; 0]);
        let missing_count = last_count + 1 - counts.first().unwrap() - counts.len() as u64;
        println!(
            "OPC UA to InfluxDB: {} changes; {missing_count} missing, in {} runs, with {} gap events",
            counts.len(),
            gap_starts.len(),
            gap_events.len()
        );
        gap_events.iter().for_each(|event| println!("{event}"));
    }
}
