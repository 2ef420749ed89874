//! The input is one line of payload, one line of condition, and then a template.

#![no_main]

use std::sync::LazyLock;

use serde_json::json;
use tagferry::config::{Loader, ValidatedConfig};
use tagferry::model::{ConfigIssues, Event};
use tagferry::route::Router;
use tagferry::util::clock;

const CONFIG: &str = "inputs.in.type = 'mqtt-listener'\ninputs.in.listen = '127.0.0.1:1883'\n\
                      outputs.out.type = 'state'";

libfuzzer_sys::fuzz_target!(|text: &str| {
    static VALIDATED_CONFIG: LazyLock<ValidatedConfig> =
        LazyLock::new(|| Loader::new("tagferry.toml".as_ref()).load(CONFIG).unwrap());
    let [payload, when, template] = text.splitn(3, '\n').collect::<Vec<_>>()[..] else {
        return;
    };
    let event = Event::new("plant/line/1", payload.to_owned());
    for (key, source) in [
        ("when", when),
        ("topic", template),
        ("path", template),
        ("data", template),
    ] {
        let routes = json!({ "route": { "from": ["in"], "to": ["out"], key: source } });
        let routes = serde_json::from_value(routes).unwrap();
        let mut issues = ConfigIssues::default();
        if let Some(router) = Router::compile(&routes, &VALIDATED_CONFIG.topology, &mut issues) {
            router.route_event(0, &event, clock::now(), &mut Vec::new());
        }
    }
});
