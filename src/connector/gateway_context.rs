//! The process-wide context that all connectors of a gateway share.

use std::any::Any;
use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::watch;

use super::{ConfigSnapshot, DirectMessage, DirectSender};
use crate::model::WriteOrigin;
use crate::points::{WriteRequest, WriteResult};
use crate::store::kv::KvStore;

#[derive(Clone)]
pub struct GatewayContext {
    pub gateway_id: String,
    /// Eight hex digits that stay with this installation and differ between clones of an image,
    /// which share a host name. Default client ids include it.
    pub instance: String,
    pub data_dir: PathBuf,
    /// The key-value store in `data_dir`.
    pub kv: KvStore,
    /// The maximum payload size in bytes that an input accepts.
    pub max_message_bytes: usize,
    /// The points and variables of the running config. The runtime replaces it at each config
    /// change, before it starts the changed connectors.
    pub config_snapshot: watch::Sender<Arc<ConfigSnapshot>>,
    /// By input name.
    command_senders: Arc<Mutex<HashMap<String, DirectSender>>>,
    singletons: Arc<Mutex<Vec<Arc<dyn Any + Send + Sync>>>>,
}

impl GatewayContext {
    pub fn new(
        gateway_id: String,
        instance: String,
        data_dir: PathBuf,
        max_message_bytes: usize,
    ) -> Self {
        Self {
            gateway_id,
            instance,
            kv: KvStore::new(&data_dir),
            data_dir,
            max_message_bytes,
            config_snapshot: watch::Sender::default(),
            command_senders: Arc::default(),
            singletons: Arc::default(),
        }
    }

    /// Sends a command to the point input `input_name`, and waits for its result.
    pub async fn write_points(
        &self,
        input_name: &str,
        request: &WriteRequest,
        origin: WriteOrigin,
    ) -> WriteResult {
        let Some(sender) = self.command_senders.lock().get(input_name).cloned() else {
            return WriteResult::unsent(format_args!("there is no input `{input_name}`"));
        };
        let (direct_message, result) = DirectMessage::from_write_request(request, origin);
        sender.send(direct_message);
        result.await.unwrap_or_else(|_| WriteResult::interrupted())
    }

    /// The runtime calls this at each config change, with the sender of each point input.
    pub(crate) fn replace_command_senders(&self, senders: HashMap<String, DirectSender>) {
        *self.command_senders.lock() = senders;
    }

    /// Returns the gateway's singleton of type `T`, such as a connection pool, and creates it on
    /// first use. It outlives runs and config changes.
    pub fn get_or_create_singleton<T: Any + Send + Sync>(
        &self,
        create: impl FnOnce() -> T,
    ) -> Arc<T> {
        let mut singletons = self.singletons.lock();
        let found = singletons
            .iter()
            .find_map(|value| value.clone().downcast().ok());
        found.unwrap_or_else(|| {
            let value = Arc::new(create());
            singletons.push(value.clone());
            value
        })
    }
}
