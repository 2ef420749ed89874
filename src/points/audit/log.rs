//! The gateway's audit log, which all inputs share.
//!
//! Adding an entry only queues it, so a bus never waits for the disk. The methods that return an
//! `io::Result` block, and commit what is queued. A record is listed or emitted only once it is
//! synced, so a power cut cannot change it or reuse its `seq`.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::sync::Notify;

use super::entry::{AuditEntry, AuditRecord};
use super::history::{self, AuditPage, AuditQuery, EntryClass, INTENT_PREFIX, LIMITS, Totals};
use super::throttle::Throttle;
use crate::points::{WriteResult, WriteStatus};
use crate::store::kv::{Batch, KvStore, Namespace};

/// Above this, the throttles hold their entries. Every other change needs a committed intent, so a
/// stalled disk stops them too.
const MAX_QUEUED_BYTES: usize = 256 * 1024;
/// A reply waits for a flush.
const FLUSH_LOCK_TIMEOUT: Duration = Duration::from_secs(1);
/// Written only because a commit without a change syncs nothing.
const SYNC_KEY: &str = "sync";

pub struct AuditLog {
    namespace: Namespace,
    /// Held across I/O. `None` until the namespace has been read.
    disk: Mutex<Option<DiskState>>,
    /// Never held across I/O.
    queue: Mutex<Queue>,
    entry_added: Notify,
}

#[derive(Clone, Copy)]
struct DiskState {
    totals: Totals,
    /// The last `seq` when the namespace was opened.
    opened_seq: u64,
    is_recovered: bool,
    has_unsynced_commit: bool,
    next_intent_number: u64,
}

#[derive(Default)]
struct Queue {
    changes: Vec<Change>,
    size_bytes: usize,
    /// By the `source` of the origin, of which a config has a bounded number.
    throttles: BTreeMap<String, Throttle>,
    is_used: bool,
}

#[derive(Clone)]
enum Change {
    /// With its number of writes, and its JSON.
    AddEntry(EntryClass, u64, Arc<[u8]>),
    DeleteIntent(String),
}

/// The durable note that a command is about to be written. If the process ends, it becomes an entry
/// with the status `unknown`. Dropping it deletes it.
pub(crate) struct WriteIntent {
    log: Arc<AuditLog>,
    keys: Vec<String>,
}

impl WriteIntent {
    /// Replaces the intent with `entry`, atomically.
    pub(crate) fn finish(mut self, entry: AuditEntry) {
        let keys = std::mem::take(&mut self.keys);
        self.log.queue_sent_entry(entry.encode_chunks(), keys);
    }
}

impl Drop for WriteIntent {
    fn drop(&mut self) {
        if !self.keys.is_empty() {
            let keys = std::mem::take(&mut self.keys);
            self.log.queue_sent_entry(Vec::new(), keys);
        }
    }
}

impl Queue {
    fn push_chunks(&mut self, class: EntryClass, chunks: Vec<(u64, Vec<u8>)>) {
        for (write_count, json) in chunks {
            self.size_bytes += json.len();
            self.changes
                .push(Change::AddEntry(class, write_count, json.into()));
        }
    }

    fn release_held_entries(&mut self, is_forced: bool) {
        if is_forced || self.size_bytes < MAX_QUEUED_BYTES {
            let (now, throttles) = (Instant::now(), self.throttles.values_mut());
            let chunks = throttles.flat_map(|throttle| throttle.release_entry(now, is_forced));
            let chunks = chunks.collect();
            self.push_chunks(EntryClass::Unsent, chunks);
        }
    }
}

impl AuditLog {
    /// Does no I/O.
    pub(crate) fn new(store: &KvStore) -> Self {
        Self {
            namespace: store.get_namespace("audit", LIMITS),
            disk: Mutex::default(),
            queue: Mutex::default(),
            entry_added: Notify::new(),
        }
    }

    /// Queues an entry that is rate-limited and evicted apart from those of sent commands.
    pub(crate) fn add_throttled_entry(&self, entry: AuditEntry) {
        let mut queue = self.queue.lock();
        queue.is_used = true;
        let throttle = queue.throttles.entry(entry.get_source().to_owned());
        throttle
            .or_insert_with(|| Throttle::new(Instant::now()))
            .hold_entry(entry);
        queue.release_held_entries(false);
        self.entry_added.notify_one();
    }

    /// Queues the entry of a command that ended with `result` before anything was written.
    pub(crate) fn add_unsent_entry(&self, mut entry: AuditEntry, result: &WriteResult) {
        entry.set_result(result);
        self.add_throttled_entry(entry);
    }

    /// Queues the entry of a write that could not wait for an intent. The caller bounds their rate.
    pub(crate) fn add_sent_entry(&self, entry: AuditEntry) {
        self.queue_sent_entry(entry.encode_chunks(), Vec::new());
    }

    fn queue_sent_entry(&self, chunks: Vec<(u64, Vec<u8>)>, intent_keys: Vec<String>) {
        let mut queue = self.queue.lock();
        queue.is_used = true;
        queue.push_chunks(EntryClass::Sent, chunks);
        let deletions = intent_keys.into_iter().map(Change::DeleteIntent);
        queue.changes.extend(deletions);
        self.entry_added.notify_one();
    }

    /// Queues the entries that the throttles hold. Call it before the process ends.
    pub(crate) fn release_held_entries(&self) {
        self.queue.lock().release_held_entries(true);
    }

    pub(crate) fn has_held_entries(&self) -> bool {
        let queue = self.queue.lock();
        queue.throttles.values().any(Throttle::has_held_entry)
    }

    /// Whether this process has added an entry, or an earlier one has.
    pub(crate) fn is_used(&self) -> bool {
        self.queue.lock().is_used || self.namespace.has_directory()
    }

    /// For one task. It also resolves if an entry was added since the last call.
    pub(crate) async fn wait_for_entry(&self) {
        self.entry_added.notified().await;
    }

    /// Returns once the intent to write `entry` is synced.
    pub(crate) fn begin_write(self: &Arc<Self>, mut entry: AuditEntry) -> io::Result<WriteIntent> {
        let message = "the gateway stopped while this was being written; read the value";
        entry.set_result(&WriteResult::new(WriteStatus::Unknown, message));
        self.with_disk(|disk| {
            let (mut batch, mut keys) = (Batch::default(), Vec::new());
            disk.next_intent_number += 1;
            for (index, (_, json)) in entry.encode_chunks().into_iter().enumerate() {
                let key = format!(
                    "{INTENT_PREFIX}{:016x}/{index:04x}",
                    disk.next_intent_number
                );
                batch.put(key.clone(), json);
                keys.push(key);
            }
            self.commit_queue(disk, Some(batch))?;
            let log = self.clone();
            Ok(WriteIntent { log, keys })
        })
    }

    /// Makes what is queued survive a crash of the process, unless another thread's sync has stalled.
    /// It follows a `begin_write`.
    pub(crate) fn flush(&self) -> io::Result<()> {
        match self.disk.try_lock_for(FLUSH_LOCK_TIMEOUT).as_deref_mut() {
            Some(Some(disk)) => self.commit_queue(disk, None),
            _ => Ok(()),
        }
    }

    /// Makes what is queued survive a power cut. Returns the `seq` of the last record.
    pub(crate) fn sync(&self) -> io::Result<u64> {
        self.with_disk(|disk| {
            let mut batch = Batch::default();
            if disk.has_unsynced_commit {
                batch.put(SYNC_KEY, []);
            }
            self.commit_queue(disk, Some(batch))?;
            Ok(disk.totals.last_seq)
        })
    }

    /// The `seq` of the last record that an earlier process stored.
    pub(crate) fn read_opened_seq(&self) -> io::Result<u64> {
        self.with_disk(|disk| Ok(disk.opened_seq))
    }

    /// Deletes the oldest entries of each class that is over its limit. For one task.
    pub(crate) fn evict_entries(&self) -> io::Result<()> {
        for class in EntryClass::ALL {
            let size_bytes = self.with_disk(|disk| Ok(disk.totals.size_bytes[class as usize]))?;
            if size_bytes > class.get_max_bytes() {
                let (batch, evicted_bytes) = history::plan_eviction(&self.namespace, class)?;
                self.with_disk(|disk| {
                    self.commit_queue(disk, Some(batch))?;
                    let size_bytes = &mut disk.totals.size_bytes[class as usize];
                    *size_bytes = size_bytes.saturating_sub(evicted_bytes);
                    Ok(())
                })?;
            }
        }
        Ok(())
    }

    /// On a disk that cannot be written, it lists what is stored.
    pub(crate) fn list_page(&self, query: &AuditQuery) -> io::Result<AuditPage> {
        let last_seq = self
            .sync()
            .or_else(|_| self.with_disk(|disk| Ok(disk.totals.last_seq)))?;
        history::list_page(&self.namespace, query, last_seq)
    }

    /// The next records after `seq`, oldest first. `last_seq` is a result of [`Self::sync`], and
    /// `seq` is one too, or 0, or the last `seq` of an earlier result.
    pub(crate) fn read_after(&self, seq: u64, last_seq: u64) -> io::Result<Vec<AuditRecord>> {
        history::read_after(&self.namespace, seq, last_seq)
    }

    fn with_disk<T>(
        &self,
        operation: impl FnOnce(&mut DiskState) -> io::Result<T>,
    ) -> io::Result<T> {
        let mut slot = self.disk.lock();
        let disk = match slot.take() {
            Some(disk) => disk,
            None => {
                let totals = history::read_totals(&self.namespace)?;
                DiskState {
                    totals,
                    opened_seq: totals.last_seq,
                    is_recovered: false,
                    // A process that was killed may have left one.
                    has_unsynced_commit: totals.last_seq > 0,
                    next_intent_number: 0,
                }
            }
        };
        operation(slot.insert(disk))
    }

    /// Commits the queue, and with `synced_batch` syncs it. After an error the queue is unchanged.
    fn commit_queue(&self, disk: &mut DiskState, synced_batch: Option<Batch>) -> io::Result<()> {
        if !disk.is_recovered {
            disk.totals = history::recover_intents(&self.namespace, disk.totals)?;
            disk.is_recovered = true;
        }
        let (changes, size_bytes) = {
            let mut queue = self.queue.lock();
            queue.release_held_entries(false);
            (queue.changes.clone(), queue.size_bytes)
        };
        if changes.is_empty() && synced_batch.is_none() {
            return Ok(());
        }
        // The log's recovery allows for one deferred sync.
        let is_synced = synced_batch.is_some() || disk.has_unsynced_commit;
        let (mut batch, mut totals) = (synced_batch.unwrap_or_default(), disk.totals);
        for change in &changes {
            match change {
                Change::AddEntry(class, write_count, json) => {
                    totals.put_entry(&mut batch, *class, *write_count, json);
                }
                Change::DeleteIntent(key) => batch.delete(key),
            }
        }
        match is_synced {
            true => self.namespace.commit(batch)?,
            false => self.namespace.commit_without_sync(batch)?,
        }
        (disk.totals, disk.has_unsynced_commit) = (totals, !is_synced);
        let mut queue = self.queue.lock();
        queue.changes.drain(..changes.len());
        queue.size_bytes -= size_bytes;
        Ok(())
    }
}
