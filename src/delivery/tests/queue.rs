//! A queue in memory.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use parking_lot::{Mutex, MutexGuard};
use tokio::sync::Notify;

use super::super::queue::QueueAccess;
use crate::model::{
    DeliveryOutcome, FIRST_NORMAL_POSITION, Gap, Priority, Record, RecordId, join_queued_ranges,
};
use crate::store::{LookaheadCursor, RecordStream};

#[derive(Default)]
pub(super) struct QueueState {
    /// By position.
    pub queued: BTreeMap<u64, Record>,
    pub settled: Vec<(u64, DeliveryOutcome)>,
    pub gaps: Vec<Gap>,
    pub is_saving_gaps: bool,
    window_bytes: usize,
    /// The queued records that the feed has not yielded.
    available: BTreeSet<u64>,
    unsettled_bytes: usize,
    /// Indexed by priority.
    next_seqs: [u64; 2],
    waker: Option<Waker>,
}

#[derive(Clone)]
pub(super) struct MemoryQueue {
    state: Arc<Mutex<QueueState>>,
    settlement: Arc<Notify>,
}

impl MemoryQueue {
    pub(super) fn new(records: impl IntoIterator<Item = Record>) -> Self {
        let queue = Self {
            state: Arc::default(),
            settlement: Arc::default(),
        };
        records.into_iter().for_each(|record| queue.push(record));
        queue
    }

    pub(super) fn lock(&self) -> MutexGuard<'_, QueueState> {
        self.state.lock()
    }

    pub(super) fn push(&self, record: Record) {
        let mut state = self.lock();
        let next_seq = &mut state.next_seqs[record.id.priority as usize];
        *next_seq = (*next_seq).max(record.id.seq + 1);
        state.available.insert(record.id.get_position());
        state.queued.insert(record.id.get_position(), record);
        state.waker.take().into_iter().for_each(Waker::wake);
    }

    pub(crate) async fn wait_until_empty(&self) {
        while !self.lock().queued.is_empty() {
            self.settlement.notified().await;
        }
    }

    pub(crate) fn list_dead_letters(&self) -> Vec<u64> {
        let state = self.lock();
        let rejected = state
            .settled
            .iter()
            .filter(|(_, outcome)| *outcome != DeliveryOutcome::Delivered);
        rejected.map(|(seq, _)| *seq).collect()
    }
}

impl RecordStream for MemoryQueue {
    fn poll_next(&mut self, cx: &mut Context<'_>) -> Poll<Option<Record>> {
        match self.poll_from(cx, 0) {
            Poll::Ready(None) => Poll::Pending,
            polled => polled,
        }
    }

    fn poll_from(&mut self, cx: &mut Context<'_>, seq: u64) -> Poll<Option<Record>> {
        let mut state = self.lock();
        state.waker = Some(cx.waker().clone());
        let Some(&seq) = state.available.range(seq..).next() else {
            return Poll::Ready(None);
        };
        if state.unsettled_bytes >= state.window_bytes {
            return Poll::Pending;
        }
        state.available.remove(&seq);
        let record = state.queued[&seq].clone();
        state.unsettled_bytes += record.window_bytes();
        Poll::Ready(Some(record))
    }

    fn acknowledge(&mut self, id: RecordId, outcome: DeliveryOutcome) {
        let mut state = self.lock();
        for seq in id.get_positions() {
            assert!(!state.available.contains(&seq), "{seq} was not yielded");
            state.unsettled_bytes -= state.queued.remove(&seq).unwrap().window_bytes();
            state
                .settled
                .push((seq % FIRST_NORMAL_POSITION, outcome.clone()));
        }
        self.settlement.notify_one();
    }

    fn release(&mut self, id: RecordId) {
        let mut state = self.lock();
        for seq in id.get_positions() {
            assert!(state.available.insert(seq), "{seq} was not yielded");
            state.unsettled_bytes -= state.queued[&seq].window_bytes();
        }
    }

    fn wake_on_append(&mut self, waker: &Waker) {
        self.lock().waker = Some(waker.clone());
    }

    fn get_queued_range(&self) -> Range<u64> {
        let state = self.lock();
        let get_seqs = |priority: Priority, first_position: u64| {
            let next_seq = state.next_seqs[priority as usize];
            let first = state.queued.range(first_position..).next();
            let first = first.filter(|(_, record)| record.id.priority == priority);
            first.map_or(next_seq, |(_, record)| record.id.seq)..next_seq
        };
        join_queued_ranges(
            get_seqs(Priority::High, 0),
            get_seqs(Priority::Normal, FIRST_NORMAL_POSITION),
        )
    }
}

impl QueueAccess for MemoryQueue {
    fn hold_delivered(&self, window: Duration) {
        assert!(window.is_zero(), "no simulated output replays");
    }

    fn requeue_held(&self) -> u64 {
        unreachable!("no simulated output replays")
    }

    fn visit_queued(&self, _: &mut LookaheadCursor, _: &mut dyn FnMut(Record)) {
        unreachable!("no simulated output reads ahead")
    }

    fn open_stream(&self, window_bytes: usize) -> Box<dyn RecordStream> {
        let mut state = self.lock();
        state.available = state.queued.keys().copied().collect();
        (state.unsettled_bytes, state.window_bytes) = (0, window_bytes);
        Box::new(self.clone())
    }

    fn list_pending_gaps(&self) -> Option<Vec<Gap>> {
        let state = self.lock();
        (!state.is_saving_gaps).then(|| state.gaps.clone())
    }

    fn remove_gap(&self, id: RecordId) {
        self.lock().gaps.retain(|gap| gap.id != id);
    }
}
