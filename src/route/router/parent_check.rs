//! Rejects `msg.parent` where no `split` can have set it.

use indexmap::IndexMap;

use super::table::Route;
use crate::expr::Reference;
use crate::model::ConfigIssues;
use crate::route::context::is_parent_path;
use crate::route::graph::build_route_path;

/// The graph of `routes` must be valid.
pub(super) fn check_parent_references(routes: &IndexMap<String, Route>, issues: &mut ConfigIssues) {
    let reads_parent =
        |references: &[Reference]| references.iter().any(|it| is_parent_path(&it.path));
    for (name, route) in routes {
        if !reads_parent(&route.rule.references) {
            continue;
        }
        let [split, when, templates] = route.rule.group_references().map(reads_parent);
        let receives_elements = receives_elements(routes, route);
        let has_elements = receives_elements || route.settings.split.is_some();
        let message = if (split && !receives_elements) || ((when || templates) && !has_elements) {
            "`msg.parent` needs `split` in this route or in one that it reads, with no `aggregate` \
             in between; the payload is `msg.data`"
        } else if templates && route.settings.aggregate.is_some() {
            "a window has no `msg.parent`; move `split` and the templates that read it to a route \
             that this one reads"
        } else {
            continue;
        };
        issues.add_error(build_route_path(name), message);
    }
}

fn receives_elements(routes: &IndexMap<String, Route>, route: &Route) -> bool {
    let mut parents = route.links.parents.iter().map(|&index| &routes[index]);
    parents.any(|parent| {
        parent.settings.aggregate.is_none()
            && (parent.settings.split.is_some() || receives_elements(routes, parent))
    })
}
