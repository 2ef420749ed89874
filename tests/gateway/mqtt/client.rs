//! Tests of the standalone MQTT client.

use std::assert_matches;

use tagferry::connectors::mqtt::{Client, ConnectionSettings, Received};
use tagferry::model::Message;

use crate::support::Mosquitto;

on_both_versions!(the_client_publishes_and_skips_oversize_messages);

#[tokio::main(flavor = "current_thread")]
async fn the_client_publishes_and_skips_oversize_messages(version: &str) {
    let broker = Mosquitto::start();
    let connection = ConnectionSettings {
        version: Some(serde_json::from_value(version.into()).unwrap()),
        ..ConnectionSettings::new(broker.url().parse().unwrap())
    };
    let mut writer = Client::connect(&connection, "writer", 100).await.unwrap();
    let mut reader = Client::connect(&connection, "reader", 100).await.unwrap();
    let create_expected = |topic, payload, retained| Received::Message {
        message: Message::new(topic, payload),
        retained,
    };

    writer.publish("doc/a", "kept", true).await.unwrap();
    reader.subscribe("doc/#").await.unwrap();
    assert_eq!(
        reader.receive_message().await.unwrap(),
        create_expected("doc/a", "kept", true)
    );
    for size in [101, 500_000] {
        writer.publish("doc/b", vec![0; size], false).await.unwrap();
        let skipped = reader.receive_message().await.unwrap();
        assert_matches!(skipped, Received::Oversize { bytes, .. } if bytes >= size);
    }
    writer.publish("doc/c", "next", false).await.unwrap();
    assert_eq!(
        reader.receive_message().await.unwrap(),
        create_expected("doc/c", "next", false)
    );
}
