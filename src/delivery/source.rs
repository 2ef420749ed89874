//! Turns queued records into what is sent: corrected, without headers or in batches, as configured.

use std::task::{Context, Poll, ready};

use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use super::batch::Batcher;
use super::policy::Policy;
use super::{DeliveryOptions, time_correction};
use crate::connector::{GatewayContext, Output};
use crate::model::{Headers, Record, RecordId};
use crate::store::RecordStream;

/// A record or a batch, and its size before compression.
pub(super) type Outgoing = (Record, usize);

pub(super) struct Source {
    pub records: Box<dyn RecordStream>,
    batcher: Option<Batcher>,
    /// False with batches: the batcher omits headers itself, after counting window bytes.
    strips_headers: bool,
    stop: CancellationToken,
}

impl Source {
    /// `window_bytes` is the limit of `records`.
    pub(super) fn new(
        records: Box<dyn RecordStream>,
        window_bytes: usize,
        options: &DeliveryOptions,
        output: &dyn Output,
        gateway_context: &GatewayContext,
        stop: CancellationToken,
    ) -> Self {
        let batch = options.settings.batch.as_ref();
        let output_format = output.get_line_format().map(|format| {
            let config_snapshot = gateway_context.config_snapshot.subscribe();
            let encoder = format.create_encoder(config_snapshot, Some(&gateway_context.kv));
            (encoder, format.get_content_type())
        });
        let gateway_id = &gateway_context.gateway_id;
        Self {
            records,
            batcher: batch
                .map(|batch| Batcher::new(batch, options, gateway_id, window_bytes, output_format)),
            strips_headers: !options.settings.headers && batch.is_none(),
            stop,
        }
    }

    /// The next record or batch in delivery order. After a stop request it yields the open batch,
    /// and then `None`.
    pub(crate) fn poll_next(
        &mut self,
        cx: &mut Context<'_>,
        policy: &Policy,
        bytes_in_flight: usize,
        now: Instant,
    ) -> Poll<Option<Outgoing>> {
        let (records, is_stopping) = (&mut self.records, self.stop.is_cancelled());
        let strips_headers = self.strips_headers;
        let mut poll_record = |cx: &mut Context<'_>| {
            if is_stopping {
                return Poll::Ready(None);
            }
            let mut polled = records.poll_next(cx);
            if let Poll::Ready(Some(record)) = &mut polled {
                prepare_record(record, strips_headers);
            }
            polled
        };
        match &mut self.batcher {
            Some(batcher) if !batcher.has_capacity(bytes_in_flight) => Poll::Pending,
            Some(batcher) => {
                let max_bytes = policy.get_batch_bytes(batcher.get_compression_ratio(), now);
                batcher.poll_batch(cx, poll_record, max_bytes, now)
            }
            None => {
                let record = ready!(poll_record(cx));
                Poll::Ready(record.map(|record| (record, 0)))
            }
        }
    }

    /// The first queued record at or after `position`, in no batch with others.
    pub(crate) fn poll_single_record(
        &mut self,
        cx: &mut Context<'_>,
        position: u64,
        now: Instant,
    ) -> Poll<Option<Outgoing>> {
        let Some(mut record) = ready!(self.records.poll_from(cx, position)) else {
            return Poll::Ready(None);
        };
        prepare_record(&mut record, self.strips_headers);
        Poll::Ready(Some(match &mut self.batcher {
            Some(batcher) => batcher.wrap_record(record, now),
            None => (record, 0),
        }))
    }

    pub(crate) fn encode_gap_event(&mut self, event: Record, now: Instant) -> Outgoing {
        match &mut self.batcher {
            Some(batcher) => batcher.encode_gap_event(event, now),
            None => (event, 0),
        }
    }

    /// When the open batch is due, unless the memory for batches is in use.
    pub(crate) fn get_deadline(&self, bytes_in_flight: usize) -> Option<Instant> {
        let batcher = self.batcher.as_ref()?;
        batcher
            .get_deadline()
            .filter(|_| batcher.has_capacity(bytes_in_flight))
    }

    /// Returns the records of a failed attempt to the queue, ahead of all that is not yet sent.
    pub(crate) fn release(&mut self, id: RecordId) {
        self.records.release(id);
        if let Some(batcher) = &mut self.batcher {
            for held_id in batcher.discard_held_records(id) {
                self.records.release(held_id);
            }
        }
    }
}

pub(super) fn prepare_record(record: &mut Record, strips_headers: bool) {
    if strips_headers {
        record.message.headers = Headers::default();
    }
    time_correction::correct_timestamp(record);
}
