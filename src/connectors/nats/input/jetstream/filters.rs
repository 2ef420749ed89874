//! Reduces an input's subjects to filters that a consumer accepts.

/// Removes each filter that another one covers.
pub(crate) fn remove_covered_filters(filters: &[String]) -> Vec<&str> {
    let mut kept: Vec<&str> = Vec::new();
    for filter in filters {
        if !kept
            .iter()
            .any(|wider| compute_covering_filter(&[wider, filter]) == *wider)
        {
            kept.retain(|narrower| compute_covering_filter(&[filter, narrower]) != *filter);
            kept.push(filter);
        }
    }
    kept
}

/// The server rejects a list in which two filters can match the same subject.
pub(crate) fn has_overlap(filters: &[&str]) -> bool {
    let overlap = |a: &str, b: &str| {
        let (mut a, mut b) = (a.split('.'), b.split('.'));
        loop {
            match (a.next(), b.next()) {
                (None, None) | (Some(">"), Some(_)) | (Some(_), Some(">")) => return true,
                (Some(a), Some(b)) if a == b || a == "*" || b == "*" => {}
                _ => return false,
            }
        }
    };
    (0..filters.len()).any(|index| {
        filters[..index]
            .iter()
            .any(|it| overlap(it, filters[index]))
    })
}

/// Returns the narrowest single filter that covers all of `filters`.
pub(crate) fn compute_covering_filter(filters: &[&str]) -> String {
    let filters: Vec<Vec<&str>> = filters.iter().map(|it| it.split('.').collect()).collect();
    let min_length = filters.iter().map(Vec::len).min().unwrap_or_default();
    let compute_token = |index: usize| {
        let is_open =
            |it: &Vec<&str>| it[index] == ">" || (index + 1 == min_length && it.len() > min_length);
        if filters.iter().any(is_open) {
            ">"
        } else if filters.iter().all(|it| it[index] == filters[0][index]) {
            filters[0][index]
        } else {
            "*"
        }
    };
    (0..min_length)
        .map(compute_token)
        .collect::<Vec<_>>()
        .join(".")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_covering_filter_matches_all_given_filters() {
        assert_eq!(compute_covering_filter(&["a.b.c", "a.x.c"]), "a.*.c");
        assert_eq!(compute_covering_filter(&["a.b", "a.b.c"]), "a.>");
        assert_eq!(compute_covering_filter(&["a.>", "b.c.d"]), "*.>");
        let filters = ["a.b", "a.*", "c", "a.d", "c"].map(String::from);
        assert_eq!(remove_covered_filters(&filters), ["a.*", "c"]);
        assert!(has_overlap(&["x", "a.*", "*.b"]) && !has_overlap(&["a", "a.>", "b.c"]));
    }
}
