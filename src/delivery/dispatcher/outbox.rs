//! The dispatcher as the connector sees it.

use std::cell::RefCell;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll};
use std::time::Duration;

use tokio::time::Instant;

use super::Dispatcher;
use crate::connector::{LookaheadCursor, Outbox, ReplayCause, Request, Response, Ticket};
use crate::delivery::time_correction;
use crate::model::Record;

/// A protocol that confirms in groups keeps about this many in flight.
const GROUPS_PER_WINDOW: usize = 8;

impl Outbox for RefCell<Dispatcher> {
    fn set_connected(&self, max_in_flight: usize) {
        let mut this = self.borrow_mut();
        this.max_in_flight = Some(max_in_flight);
        this.state
            .policy
            .record_connect(max_in_flight, Instant::now());
        this.is_shown_blocked = true;
        this.show_status();
    }

    fn poll_request(&self, cx: &mut Context<'_>, has_capacity: bool) -> Poll<Request> {
        self.borrow_mut().poll_request(cx, has_capacity)
    }

    fn respond(&self, ticket: Ticket, response: Response) {
        self.borrow_mut().handle_response(ticket, response);
    }

    fn record_pong(&self) {
        self.borrow_mut().in_flight.record_pong(Instant::now());
    }

    fn get_group_bytes(&self) -> usize {
        self.borrow().state.policy.bandwidth.get_window_bytes() / GROUPS_PER_WINDOW
    }

    fn get_longest_upload(&self) -> Duration {
        self.borrow().state.policy.get_longest_upload()
    }

    fn record_encoded_size(&self, record_bytes: usize, encoded_bytes: usize) {
        let mut this = self.borrow_mut();
        let difference = (encoded_bytes as u64).wrapping_sub(record_bytes as u64);
        this.counters.bytes_sent.fetch_add(difference, Relaxed);
        if let Some(limit) = &mut this.state.rate_limit {
            limit.correct_last_send(record_bytes, encoded_bytes);
        }
    }

    fn start_replay(&self, cause: ReplayCause) {
        let mut this = self.borrow_mut();
        let (bytes, window) = (this.queue.requeue_held(), this.replay_window);
        (this.state.replay_pacer).start(bytes, cause, window, Instant::now());
    }

    fn read_ahead(&self, cursor: &mut LookaheadCursor, visit: &mut dyn FnMut(&Record)) {
        let queue = self.borrow().queue.clone();
        queue.visit_queued(cursor, &mut |mut record| {
            time_correction::correct_timestamp(&mut record);
            visit(&record);
        });
    }
}
