//! The form hints and page extension of computed points.

use crate::connector::PageSettings;

pub(crate) const PAGE: PageSettings = PageSettings {
    summary: "Calculates points from the points of other devices, such as a site total.",
    files: &[
        ("extension.js", include_str!("extension.js")),
        ("preview.js", include_str!("preview.js")),
    ],
    ..PageSettings::DEFAULT
};
