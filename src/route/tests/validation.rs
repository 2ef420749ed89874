use super::*;

#[track_caller]
fn assert_reports(routes: &str, is_error: bool, expected: &[&str]) {
    let (router, issues) = compile_routes(routes);
    let is_expected = |issue: &String| expected.iter().all(|part| issue.contains(part));
    assert!(issues.iter().any(is_expected), "{routes}\n{issues:#?}");
    assert_eq!(router.is_none(), is_error, "{routes}\n{issues:#?}");
}

#[test]
fn invalid_sources_and_destinations_are_rejected_with_a_hint() {
    for (keys, issue_path, expected) in [
        ("from = ['plnt']", "from[0]", "did you mean `plant`?"),
        ("from = []", "from", "at least one"),
        ("from = ['bus', 'bus']", "from[1]", "twice"),
        ("from = ['r']", "from", "cycle: `r` reads `r`"),
        ("from = ['bus']\nto = ['clod']", "to[0]", "`cloud`?"),
        ("from = ['bus']\nto = ['plant']", "to[0]", "not accept"),
        ("from = ['bus']\nto = ['r']", "to[0]", "is a route"),
        ("from = ['gateway.audit']\nto = ['bus']", "to", "forever"),
        ("from = ['orders']\nreply = {}", "reply", "add `topic`"),
        ("from = ['bus']\nreply.topic = 'a'", "reply", "cannot carry"),
        (
            "from = ['local']\nto = ['bus']\nreply.data = 'ok'",
            "reply.data",
            "remove",
        ),
    ] {
        let issue_path = format!("routes.r.{issue_path}: ");
        assert_reports(&format!("[r]\n{keys}"), true, &[&issue_path, expected]);
    }
    assert_reports(
        "bus.from = ['local']\nr.from = ['bus']",
        true,
        &["ambiguous"],
    );
}

#[test]
fn invalid_conditions_and_templates_are_reported_at_their_keys() {
    for (key, source, expected) in [
        ("match", "a.>.b", "must come last"),
        ("when", "message.data.x == 1", "unknown variable `message`"),
        ("when", "msg.subjet == 'a'", "did you mean `subject`?"),
        ("when", "msg.meta.sequence > 1", "did you mean `seq`?"),
        ("when", "msg.data.x.shout()", "unknown function `shout`"),
        ("when", "msg.data.x + 1", "not a boolean"),
        ("when", "msg.subject", "not a boolean"),
        ("when", "'yes'", "not a boolean"),
        ("when", "size(msg.data)", "not a boolean"),
        ("when", "msg.data.filter(x, x > 1)", "not a boolean"),
        ("when", "{{ .msg.data.x }}", "not a template"),
        ("when", "msg.subject == “a”", "curly quote"),
        ("topic", "{{\u{a0}.msg.subject }}", "non-breaking"),
        ("topic", "", "the template is empty"),
        ("topic", "{{ .data.id }}", "unknown field `data`"),
        ("topic", "{{ .msg.id }}", "under `msg.data`"),
        ("topic", "{{ msg.data.id }}", "with a dot first"),
        ("topic", "{{ .msg.data.device-id }}", "`index .msg.data"),
        ("topic", "{{ .msg.subject.x }}", "has no fields"),
        ("path", "{{ .msg.subject", "of the template"),
        ("data", "{{ toJSON .msg.data }}", "did you mean `toJson`?"),
        ("data", "{{ if .gateway.name }}a{{ end }}", "`gateway.name`"),
        ("data", "{{ $x }}", "variable"),
        ("data", r#"{"a": {{ .msg.data }},}"#, "not valid JSON"),
        ("headers.x-tagferry-ingress", "a", "sets"),
        ("reply.data", "{{ nothing }}", "not defined"),
    ] {
        let routes = format!(
            "[r]\nfrom = ['plant']\n{key} = {}",
            toml::Value::from(source)
        );
        assert_reports(&routes, true, &[&format!("routes.r.{key}: "), expected]);
    }
    let spaced = "[r]\nfrom = ['plant']\npass_headers = ['a b']";
    assert_reports(spaced, true, &["pass_headers[0]", "not a header name"]);
}

#[test]
fn cycle_is_reported_without_its_downstream_routes() {
    let routes = "tail.from = ['a']\na.from = ['plant', 'b']\nb.from = ['a']";
    assert_reports(routes, true, &["routes.a.from", "`a` reads `b` reads `a`"]);
}

#[test]
fn chain_length_and_path_count_are_limited() {
    let chain = |length: usize, parent_offset: usize| {
        let link = |n: usize| {
            format!(
                "r{n}.from = ['r{}', 'r{}']\n",
                n - 1,
                n.saturating_sub(parent_offset)
            )
        };
        let links: String = (2..length).map(link).collect();
        format!("r0.from = ['plant']\nr1.from = ['r0']\n{links}")
    };
    let longest = build_router(&format!("{}r31.to = ['hub']", chain(32, 99)));
    assert_eq!(
        route_event(&longest, PLANT, &create_event("a", "")).len(),
        31
    );
    assert_reports(&chain(33, 99), true, &["at most 32 routes"]);
    assert_reports(&chain(30, 2), true, &["1000 chains"]);
}

#[test]
fn likely_misconfigurations_produce_warnings() {
    let route = |keys: &str| format!("[r]\nfrom = ['plant']\n{keys}");
    assert_reports(&route(""), false, &["inputs.bus: no route reads"]);
    assert_reports(&route(""), false, &["routes.r: ", "nowhere"]);
    assert_reports(&route("match = 'a/#'"), false, &["matched literally"]);
    assert_reports(&route("path = '.a'"), false, &["only a state output"]);
    let unset = route("topic = '{{ .gateway.vars.zone }}'");
    assert_reports(&unset, false, &["`gateway.vars.zone` is not set"]);
    let valid_routes = "[r]\nfrom = ['plant', 'local', 'bus', 'orders']\nto = ['hub']";
    assert_eq!(compile_routes(valid_routes).1, [""; 0]);
}
