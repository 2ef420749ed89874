//! Key-value buckets.

use std::sync::Arc;

use bytes::Bytes;
use tagferry::connectors::nats::{Bucket, Client, ConnectionSettings, Entry};

use crate::support::{NatsServer, TEST_TIMEOUT};

async fn open_client(server: &NatsServer) -> Arc<Client> {
    let connection = ConnectionSettings::with_servers(vec![server.url().parse().unwrap()]);
    Arc::new(Client::open(&connection, "test").await.unwrap())
}

fn create_entry(key: &str, revision: u64, value: &'static str) -> Entry {
    Entry {
        key: key.to_owned(),
        revision,
        value: Ok(Bytes::from(value)),
    }
}

#[tokio::test]
async fn a_bucket_lists_the_latest_values_within_its_size_limit() {
    let server = NatsServer::start();
    let client = open_client(&server).await;
    let bucket = Bucket::open_or_create(client.clone(), "b", 100)
        .await
        .unwrap();
    assert_eq!(bucket.list_and_watch("s.").await.unwrap().0, []);
    for (key, value) in [
        ("s.a", "old"),
        ("s.b", "two"),
        ("t.a", "x"),
        ("s.a", "newer"),
        ("s.c", "x"),
    ] {
        bucket.put(key, value.into()).await.unwrap();
    }
    let mut other = server.client();
    other.send("$KV.b.s.c", "", &[("KV-Operation", "DEL")], b"");
    other.request("$KV.b.t.b", "x");

    let listed = bucket.list_and_watch("s.").await.unwrap().0;
    assert_eq!(
        listed,
        [
            create_entry("s.b", 2, "two"),
            create_entry("s.a", 4, "newer")
        ]
    );
    assert!(bucket.put("s.a", vec![0; 101].into()).await.is_err());
    assert!(bucket.put("s.*", Bytes::new()).await.is_err());
    let small_bucket = Bucket::open_or_create(client, "b", 3).await.unwrap();
    assert_eq!(
        small_bucket.list_and_watch("s.").await.unwrap().0[1].value,
        Err(5)
    );
}

#[tokio::test]
async fn a_listing_has_every_key_while_they_are_being_replaced() {
    let server = NatsServer::start();
    let bucket = Bucket::open_or_create(open_client(&server).await, "b", 100)
        .await
        .unwrap();
    let keys = Vec::from_iter((0..20).map(|n| format!("s.{n}")));
    let replace_all = async || {
        let puts = keys.iter().map(|key| bucket.put(key, "x".into()));
        futures_util::future::try_join_all(puts).await.unwrap();
    };
    replace_all().await;
    for _ in 0..100 {
        let reader = Bucket::open_or_create(open_client(&server).await, "b", 100);
        let reader = reader.await.unwrap();
        let (listed, ()) = tokio::join!(reader.list_and_watch("s."), async {
            replace_all().await;
            replace_all().await;
        });
        assert_eq!(listed.unwrap().0.len(), keys.len());
    }
}

#[tokio::test]
async fn a_watch_starts_at_the_latest_value_and_fails_with_its_connection() {
    let mut server = NatsServer::start();
    let bucket = Bucket::open_or_create(open_client(&server).await, "b", 100)
        .await
        .unwrap();
    for value in ["old", "latest"] {
        bucket.put("a", value.into()).await.unwrap();
    }
    let mut watch = bucket.watch(&["a", "b"]).await.unwrap();
    let mut next = async || {
        tokio::time::timeout(TEST_TIMEOUT, watch.next())
            .await
            .unwrap()
    };
    assert_eq!(next().await.unwrap(), create_entry("a", 2, "latest"));
    for key in ["c", "b"] {
        bucket.put(key, "1".into()).await.unwrap();
    }
    assert_eq!(next().await.unwrap(), create_entry("b", 4, "1"));
    server.kill();
    assert!(
        next()
            .await
            .unwrap_err()
            .message
            .contains("lost the connection")
    );
}
