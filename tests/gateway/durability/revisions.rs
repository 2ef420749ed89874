//! Config changes through the API, and the revision that they must leave.

use std::fs;

use crate::support::{Gateway, TEST_TIMEOUT};

/// Revision 0 is the initial config.
pub(super) struct Revisions {
    base: String,
    url: String,
    last_sent: u64,
    /// The last revision that got status 200, or was found in the file after a crash.
    last_confirmed: u64,
    pub accepted_count: u64,
}

impl Revisions {
    pub(super) fn new(gateway: &Gateway) -> Self {
        Self {
            base: fs::read_to_string(gateway.config_path()).unwrap(),
            url: gateway.url() + "/api/v1/config",
            last_sent: 0,
            last_confirmed: 0,
            accepted_count: 0,
        }
    }

    /// Each revision renames a route, restarts an output, and has its number at both ends of the
    /// file.
    fn build_config(&self, n: u64) -> String {
        if n == 0 {
            return self.base.clone();
        }
        let absent = format!("[outputs.absent]\nkeep_alive = \"{}s\"", 10 + n % 1000);
        format!(
            "# Revision {n}\n{}\n[routes.revision_{n}]\nfrom = [\"local\"]\nmatch = \"none\"\nto = [\"absent\"]\n",
            self.base.replace("[outputs.absent]", &absent)
        )
    }

    /// Returns false if the gateway or its disk is unavailable.
    pub(super) fn put_next_revision(&mut self, token: &str) -> bool {
        self.last_sent += 1;
        let request = ureq::put(&self.url).header("Authorization", format!("Bearer {token}"));
        let request = request
            .config()
            .proxy(None)
            .timeout_global(Some(TEST_TIMEOUT))
            .build();
        let is_accepted = request.send(self.build_config(self.last_sent)).is_ok();
        if is_accepted {
            (self.last_confirmed, self.accepted_count) = (self.last_sent, self.accepted_count + 1);
        }
        is_accepted
    }

    #[track_caller]
    pub(super) fn assert_file_is_complete_and_current(&mut self, gateway: &Gateway) {
        let found = fs::read_to_string(gateway.config_path()).unwrap();
        let allowed = self.last_confirmed..=self.last_sent;
        let revision = allowed.clone().find(|n| self.build_config(*n) == found);
        self.last_confirmed =
            revision.unwrap_or_else(|| panic!("not one of {allowed:?}:\n{found}"));
    }

    #[track_caller]
    pub(super) fn assert_running(&self, gateway: &Gateway) {
        let route = format!("revision_{}", self.last_confirmed);
        let routes = gateway.get_status()["routes"].take();
        assert_eq!(
            routes[&route].is_object(),
            self.last_confirmed > 0,
            "{route} in {routes}"
        );
    }
}
