//! Random operations on two queues, checked against a model of a few sets.

use std::collections::{BTreeMap, BTreeSet};

use fastrand::Rng;

use super::*;
use crate::model::RecordId;

#[derive(Default)]
struct Model {
    name: &'static str,
    limits: QueueLimits,
    written: Vec<Message>,
    ids: BTreeMap<u64, RecordId>,
    /// The records that must be delivered.
    queued: BTreeSet<u64>,
    /// The records removed since the last flush, which a crash may restore.
    unsaved: BTreeSet<u64>,
    /// The records that must become dead letters, unless a crash restores them.
    rejected: BTreeSet<u64>,
    /// During a trial: the delivered records and the rejected records.
    trial: Option<(BTreeSet<u64>, BTreeSet<u64>)>,
    reader: Option<Reader>,
    in_flight: Vec<RecordId>,
}

impl Model {
    fn append(&mut self, queue: &Queue, append: &mut Append, random: &mut Rng) {
        for _ in 0..[1, 3, 80][random.usize(..3)] {
            let seq = self.written.len() as u64;
            let message = match random.u8(..40) {
                0 => build_random_message(random, 150_000),
                1 => Message::default(),
                _ => build_message(seq),
            };
            append.push(queue, &message, Timestamp::default(), false);
            self.written.push(message);
            self.queued.insert(seq);
        }
    }

    fn read(&mut self, queue: &Queue, max_count: usize) {
        let reader = self
            .reader
            .get_or_insert_with(|| queue.create_reader(usize::MAX));
        for _ in 0..max_count {
            let is_unsent = |seq: &&u64| !self.in_flight.iter().any(|id| id.seq == **seq);
            let oldest = self.queued.iter().find(is_unsent);
            let Some(Record { id, message, .. }) = read_next(reader) else {
                return assert_eq!(oldest, None);
            };
            assert!(
                self.queued.get(&id.seq).filter(is_unsent).is_some(),
                "{id:?}"
            );
            assert!(self.limits.live_first || oldest == Some(&id.seq));
            assert_eq!(message, self.written[id.seq as usize]);
            assert_eq!(*self.ids.entry(id.seq).or_insert(id), id);
            self.in_flight.push(id);
        }
    }

    fn acknowledge(&mut self, random: &mut Rng) {
        random.shuffle(&mut self.in_flight);
        for id in self
            .in_flight
            .split_off(random.usize(..=self.in_flight.len() / 8))
        {
            let is_rejected = random.u8(..30) == 0;
            let outcome = match is_rejected {
                true => DeliveryOutcome::Rejected(format!("{}{}", self.name, id.seq)),
                false => DeliveryOutcome::Delivered,
            };
            self.reader.as_mut().unwrap().acknowledge(id, outcome);
            self.queued.remove(&id.seq);
            match (&mut self.trial, is_rejected) {
                (Some((delivered, _)), false) => delivered.insert(id.seq),
                (Some((_, rejected_seqs)), true) => rejected_seqs.insert(id.seq),
                (None, false) => self.unsaved.insert(id.seq),
                (None, true) => self.unsaved.insert(id.seq) | self.rejected.insert(id.seq),
            };
        }
    }

    fn disconnect(&mut self) {
        self.reader = None;
        self.in_flight.clear();
    }

    fn end_trial(&mut self, rewind: bool) {
        let (delivered, rejected_seqs) = self.trial.take().unwrap_or_default();
        self.queued.extend(rejected_seqs);
        match rewind {
            true => self.queued.extend(delivered),
            false => self.unsaved.extend(delivered),
        }
    }

    fn assert_state_after_reopen(&mut self, queue: &Queue) {
        self.disconnect();
        self.end_trial(true);
        queue.configure(self.limits);
        let found: BTreeSet<_> = queue.scan().map(|record| record.unwrap().id.seq).collect();
        assert!(found.is_superset(&self.queued));
        assert!(found.is_subset(&(&self.queued | &self.unsaved)));
        self.rejected = &self.rejected - &found;
        self.queued = found;
    }
}

fn run_seed(seed: u64) {
    let mut random = Rng::with_seed(seed);
    let mut fixture = Fixture::new();
    let mut models = ["a", "b"].map(|name| Model {
        name,
        ..Model::default()
    });
    for _ in 0..300 {
        let queues = fixture.store.queues();
        let model = &mut models[random.usize(..2)];
        let queue = queues.get(model.name);
        match random.u8(..100) {
            0..30 => {
                let mut append = Append::default();
                model.append(&queue, &mut append, &mut random);
                fixture.store.commit([append]).unwrap();
            }
            30..50 => model.read(&queue, random.usize(..100)),
            50..70 => model.acknowledge(&mut random),
            70..74 => model.disconnect(),
            74..79 => fixture.store.maintain(random.bool()),
            79..83 => {
                model.limits.live_first = random.bool();
                model.limits.max_size = random.bool().then_some(100_000);
                queue.configure(model.limits);
            }
            83..86 => {
                queue.begin_trial();
                model.trial.get_or_insert_default();
            }
            86..92 => {
                let rewind = random.bool();
                if rewind {
                    model.disconnect();
                }
                queue.end_trial(rewind);
                model.end_trial(rewind);
            }
            92..94 => {
                fixture.store.flush().unwrap();
                models.iter_mut().for_each(|model| model.unsaved.clear());
            }
            choice => {
                if choice < 98 {
                    fixture = fixture.crash();
                } else {
                    fixture = fixture.restart();
                    models.iter_mut().for_each(|model| model.unsaved.clear());
                }
                let queues = fixture.store.queues();
                models
                    .iter_mut()
                    .for_each(|model| model.assert_state_after_reopen(&queues.get(model.name)));
            }
        }
        for model in &models {
            let queue = fixture.store.queues().get(model.name);
            assert_eq!(queue.get_stats().queued, model.queued.len() as u64);
            assert_eq!(queue.freeze_gaps(), Some(Vec::new()));
        }
        assert_eq!(fixture.store.queues().list_alarms(), []);
    }
    check_dead_letters(&fixture.restart(), &models);
}

fn check_dead_letters(fixture: &Fixture, models: &[Model]) {
    let letters = fixture.store.queues().dead_letters();
    let (mut reasons, mut from) = (BTreeSet::new(), 0);
    while let Some(stored) = letters.list(from, 1).unwrap().pop() {
        reasons.insert(stored.dead_letter.reason);
        from = stored.id + 1;
    }
    for Model { name, rejected, .. } in models {
        assert!(
            rejected
                .iter()
                .all(|seq| reasons.contains(&format!("{name}{seq}")))
        );
    }
}

#[test]
fn the_store_matches_its_model() {
    let seeds = std::env::var("TAGFERRY_ROUNDS").map_or(6, |rounds| rounds.parse().unwrap());
    for seed in 0..seeds {
        println!("seed {seed}");
        run_seed(seed);
    }
}
