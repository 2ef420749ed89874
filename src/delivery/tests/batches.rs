//! Batches, headers and `rate_limit`.

use std::io::Read;
use std::sync::atomic::Ordering::Relaxed;

use super::*;

fn create_numbered(seqs: impl IntoIterator<Item = u64>) -> Vec<Record> {
    seqs.into_iter()
        .map(|seq| create_record(seq, seq.to_string()))
        .collect()
}

/// Returns the messages that a working destination gets.
fn send_all(settings: &str, records: impl IntoIterator<Item = Record>) -> Vec<Record> {
    simulate(1, async {
        let simulation = Simulation::start(Scenario::default(), settings, records);
        simulation.drain(secs(60)).await;
        let accepted = std::mem::take(&mut simulation.get_history().accepted);
        let sent_bytes: usize = accepted.iter().map(|(_, it)| it.message.size()).sum();
        assert_eq!(
            simulation.counters.bytes_sent.load(Relaxed),
            sent_bytes as u64
        );
        accepted.into_iter().map(|(_, record)| record).collect()
    })
}

#[test]
fn by_default_a_record_passes_unchanged() {
    assert_eq!(
        send_all("", [create_record(1, "x")]),
        [create_record(1, "x")]
    );
}

#[test]
fn headers_can_be_omitted() {
    let sent = send_all("headers = false", [create_record(1, "x")]);
    assert!(sent[0].message.headers.is_empty());
}

#[test]
fn a_batch_covers_only_consecutive_records_of_one_epoch() {
    let mut records = create_numbered([1, 2, 3, 4, 90, 95, 96, 97]);
    records[7].id.epoch = 8;
    let batches = send_all("batch.max_events = 3", records);
    let ids: Vec<_> = batches
        .iter()
        .map(|batch| batch.id.format_message_id("q"))
        .collect();
    assert_eq!(ids, ["q-7-1+3", "q-7-4", "q-7-90", "q-7-95+2", "q-8-97"]);
}

#[test]
fn no_batch_is_over_the_size_limit_but_for_a_large_event_alone() {
    let mut records = create_numbered(0..100);
    records[50].message.payload = vec![b'x'; 5000].into();
    let batches = send_all("batch.max_size = '1KiB'", records);
    let large = batches
        .iter()
        .filter(|batch| batch.message.payload.len() > 1024);
    assert!(large.map(|batch| batch.id).eq([create_record(50, "").id]));
}

#[test]
fn a_half_full_batch_goes_after_max_wait() {
    simulate(1, async {
        let settings = "batch.max_wait = '7s'";
        let simulation = Simulation::start(Scenario::default(), settings, create_numbered(0..2));
        assert_eq!(simulation.drain(secs(60)).await.as_secs(), 7);
        assert_eq!(simulation.get_history().accepted.len(), 1);
    });
}

#[test]
fn a_window_smaller_than_a_batch_does_not_make_it_wait() {
    simulate(1, async {
        let settings = "batch.max_wait = '1h'";
        let simulation = Simulation::start(Scenario::default(), settings, create_numbered(0..500));
        simulation
            .reloadable
            .send_modify(|options| options.window_bytes = 4096);
        sleep(secs(60)).await;
        simulation.stop.cancel();
        simulation.drain(secs(1)).await;
    });
}

#[test]
fn batches_that_await_a_response_are_bounded() {
    simulate(1, async {
        let settings = "batch.max_size = '1KiB'";
        let simulation = Simulation::start(Scenario::default(), settings, create_numbered(0..500));
        simulation.drain(secs(60)).await;
        assert_eq!(simulation.get_history().peak_in_flight, 4);
    });
}

#[test]
fn a_rejected_batch_is_split_until_only_the_bad_event_is_rejected() {
    simulate(1, async {
        let scenario = Scenario {
            max_in_flight: 1,
            poison: [13].into(),
            ..Scenario::default()
        };
        let settings = "batch = { max_events = 20, max_wait = '1h' }";
        let simulation = Simulation::start(scenario, settings, create_numbered(0..40));
        sleep(secs(60)).await;
        simulation.stop.cancel();
        simulation.drain(secs(1)).await;
        assert_eq!(simulation.queue.list_dead_letters(), [13]);
        assert!(
            simulation
                .list_accepted()
                .into_iter()
                .eq((0..40).filter(|seq| *seq != 13))
        );
    });
}

#[test]
fn batches_stay_under_a_size_limit_that_the_destination_does_not_announce() {
    for poison_refusal in [Refusal::Reject, Refusal::Disconnect] {
        simulate(1, async {
            let scenario = Scenario {
                max_payload_bytes: 10_000,
                poison_refusal,
                ..Scenario::default()
            };
            let simulation = Simulation::start(scenario, "batch = {}", create_records(20_000, 100));
            simulation.drain(secs(120)).await;
            let history = simulation.get_history();
            assert!(history.refusal_count < 150, "{}", history.refusal_count);
            assert!(history.accepted.len() < 20_000 / 20);
            assert_eq!(simulation.queue.list_dead_letters(), [0; 0]);
        });
    }
}

/// Readings that vary as a three-phase meter's do.
fn create_meter_samples() -> Vec<Record> {
    let mut random = fastrand::Rng::with_seed(1);
    let mut near = |middle: f64, spread: f64| middle + (random.f64() - 0.5) * spread;
    let samples = (0..3000).map(|seq| {
        let timestamp = create_timestamp(1_800_000_000_000 + seq * 1000 + near(2.0, 4.0) as i64);
        let payload = format!(
            r#"{{"device":"meter","time":"{}","values":{{"voltage_l1":{:.1},"voltage_l2":{:.1},"voltage_l3":{:.1},"current":{:.2},"power":{:.1},"frequency":{:.2},"energy":{:.2}}}}}"#,
            timestamp.to_rfc3339(),
            near(230.0, 4.0),
            near(230.0, 4.0),
            near(230.0, 4.0),
            near(12.0, 2.0),
            near(2760.0, 400.0),
            near(50.0, 0.1),
            48_213.0 + seq as f64 / 1300.0,
        );
        Record {
            timestamp,
            ..create_record(seq.unsigned_abs(), payload)
        }
    });
    samples.collect()
}

#[test]
fn compression_cuts_meter_data_at_least_fivefold_and_loses_nothing() {
    let send = |compression: &str| {
        let settings = format!("batch.compression = '{compression}'");
        let batches = send_all(&settings, create_meter_samples());
        let sent_bytes: usize = batches.iter().map(|batch| batch.message.size()).sum();
        let payloads = batches.into_iter().flat_map(|batch| batch.message.payload);
        (Vec::from_iter(payloads), sent_bytes)
    };
    let (plain, (zstd, zstd_sent), (gzip, gzip_sent)) =
        (send("none").0, send("zstd"), send("gzip"));
    let mut gunzipped = Vec::new();
    flate2::read::MultiGzDecoder::new(&gzip[..])
        .read_to_end(&mut gunzipped)
        .unwrap();
    assert!(gunzipped == plain && zstd::decode_all(&zstd[..]).unwrap() == plain);
    let samples = create_meter_samples().into_iter();
    let unbatched: usize = samples.map(|sample| sample.message.size()).sum();
    assert!(
        unbatched >= 5 * zstd_sent.max(gzip_sent),
        "{unbatched} became {zstd_sent} and {gzip_sent}"
    );
}

#[test]
fn the_rate_limit_holds_even_after_a_long_idle_period() {
    simulate(1, async {
        let first = [create_record(0, "")];
        let simulation = Simulation::start(Scenario::default(), "rate_limit = 1000", first);
        sleep(secs(3600)).await;
        create_records(1000, 90)
            .skip(1)
            .for_each(|record| simulation.queue.push(record));
        sleep(secs(20)).await;
        let sent_bytes = simulation.counters.bytes_sent.load(Relaxed);
        assert!((20_000..20_300).contains(&sent_bytes), "{sent_bytes}");
    });
}

#[test]
fn a_stop_does_not_wait_for_the_rate_limit() {
    simulate(1, async {
        let records = [create_record(1, vec![0; 9000]), create_record(2, "x")];
        let simulation = Simulation::start(Scenario::default(), "rate_limit = 1", records);
        sleep(secs(1)).await;
        simulation.stop.cancel();
        sleep(Duration::from_millis(1)).await;
        assert!(simulation.task.is_finished());
        assert_eq!(simulation.list_accepted(), [1]);
    });
}

#[test]
fn one_rejection_of_a_small_batch_does_not_keep_batches_small() {
    simulate(1, async {
        let scenario = Scenario {
            max_in_flight: 1,
            outage: Some((secs(0)..Duration::from_micros(1_006_500), Refusal::Reject)),
            ..Scenario::default()
        };
        let simulation = Simulation::start(scenario, "batch = {}", create_records(2, 100));
        simulation.drain(secs(9)).await;
        assert_eq!(simulation.get_history().refusal_count, 1);
        create_records(3000, 100)
            .skip(2)
            .for_each(|record| simulation.queue.push(record));
        simulation.drain(secs(9)).await;
        assert!(simulation.get_history().accepted.len() < 50);
    });
}
