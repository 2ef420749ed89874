//! A thread of the runtime itself, which starts on demand and is restarted after a failure.

use futures_util::FutureExt;
use tracing::{error, error_span};

use super::alarms::Alarms;
use super::worker::{RunFactory, Worker};
use crate::model::AlarmSource;

pub(super) struct SupervisedWorker {
    name: &'static str,
    /// The gateway alarm that a failure raises. The next run must clear it.
    failure_alarm: &'static str,
    worker: Option<Worker>,
    last_error: Option<String>,
    is_stopped: bool,
}

impl SupervisedWorker {
    pub(super) fn new(name: &'static str, failure_alarm: &'static str) -> Self {
        Self {
            name,
            failure_alarm,
            worker: None,
            last_error: None,
            is_stopped: false,
        }
    }

    /// Reports a run that has ended, or starts one. `create_run` returns `None` if there is no work.
    pub(super) fn supervise(
        &mut self,
        alarms: &Alarms,
        create_run: impl FnOnce() -> Option<RunFactory>,
    ) {
        let name = self.name;
        if let Some(worker) = &mut self.worker {
            let Some(result) = worker.join().now_or_never() else {
                return;
            };
            let message = result.err().map(|error| error.message);
            if message != self.last_error {
                error!(
                    worker = name,
                    error = message,
                    "a worker failed, and is restarted"
                );
            }
            alarms.set_reported_alarm(AlarmSource::Gateway, self.failure_alarm, message.clone());
            (self.worker, self.last_error) = (None, message);
        } else if !self.is_stopped
            && let Some(run) = create_run()
        {
            let span = error_span!(parent: None, "worker", name);
            self.worker = Some(Worker::spawn(name, span, run));
        }
    }

    /// The thread runs until the returned future is polled.
    pub(super) fn stop(&mut self) -> impl Future<Output = ()> + use<> {
        self.is_stopped = true;
        let worker = self.worker.take();
        async {
            if let Some(worker) = worker {
                worker.abort().await;
            }
        }
    }
}
