//! Classifies a response by its status code.

use std::time::{Duration, SystemTime};

use hyper::StatusCode;
use hyper::header::{self, HeaderMap};

use crate::connector::{ConnectorError, ConnectorErrorKind, Response};

/// The limit keeps one wrong header from stopping an unattended gateway indefinitely.
const MAX_RETRY_AFTER: Duration = Duration::from_secs(3600);
const MAX_QUOTED_CHARS: usize = 200;

pub(super) struct HttpResponse {
    pub status: StatusCode,
    pub headers: HeaderMap,
    /// The start of the body, with secrets masked.
    pub text: String,
}

impl HttpResponse {
    /// The error is a failed login, which ends the run.
    pub(crate) fn classify(&self, server: &str) -> Result<Response, ConnectorError> {
        let build_error = |kind, detail: &str| ConnectorError {
            retry_after: self.parse_retry_after(),
            ..ConnectorError::new(kind, format!("{server} answered {}{detail}", self.status))
        };
        let refusal = |detail: &str| build_error(ConnectorErrorKind::Refused, detail);
        let login_failure =
            || build_error(ConnectorErrorKind::Unauthorized, "; check the credentials");
        Ok(match self.status.as_u16() {
            200..=299 => Response::Delivered,
            401 | 407 => return Err(login_failure()),
            // A web application firewall answers this to a single payload.
            403 => Response::Rejected(login_failure()),
            429 => Response::Throttled(refusal("; sending more slowly")),
            300..=399 => Response::Unavailable(refusal(
                "; redirects are not followed, so set `url` to the final address",
            )),
            404 | 405 | 410 | 414 | 421 | 426 => {
                Response::Unavailable(refusal("; check `url` and `method`"))
            }
            402 | 408 | 423 | 425 => Response::Unavailable(refusal("; trying again")),
            400..=499 => Response::Rejected(refusal(&self.quote_body())),
            _ => Response::Unavailable(refusal("; trying again")),
        })
    }

    /// The start of the body on one line, after a colon.
    fn quote_body(&self) -> String {
        let words = self.text.split_whitespace();
        let quote = words.flat_map(|word| " ".chars().chain(word.chars()));
        let quote: String = quote.take(MAX_QUOTED_CHARS).collect();
        let colon = if quote.is_empty() { "" } else { ":" };
        format!("{colon}{quote}")
    }

    fn parse_retry_after(&self) -> Option<Duration> {
        let text = |name| self.headers.get(name)?.to_str().ok();
        let date = |name| httpdate::parse_http_date(text(name)?).ok();
        let delay = match text(header::RETRY_AFTER)?.parse() {
            Ok(seconds) => Duration::from_secs(seconds),
            Err(_) => {
                // Uses the server's clock, because the local clock may be unsynchronized.
                let now = date(header::DATE).unwrap_or_else(SystemTime::now);
                date(header::RETRY_AFTER)?.duration_since(now).ok()?
            }
        };
        Some(delay.min(MAX_RETRY_AFTER))
    }
}

#[cfg(test)]
mod tests {
    use std::assert_matches;

    use super::*;

    fn build_response(status: u16, headers: &[(&str, &str)]) -> HttpResponse {
        let parse = |(name, value): &(&str, &str)| (name.parse().unwrap(), value.parse().unwrap());
        HttpResponse {
            status: StatusCode::from_u16(status).unwrap(),
            headers: headers.iter().map(parse).collect(),
            text: String::new(),
        }
    }

    #[test]
    fn only_a_refusal_of_the_event_itself_is_a_rejection() {
        let classify = |status| build_response(status, &[]).classify("host");
        for status in [301, 307, 404, 405, 408, 500, 503] {
            assert_matches!(classify(status), Ok(Response::Unavailable(_)), "{status}");
        }
        for status in [400, 403, 409, 413, 415, 422] {
            assert_matches!(classify(status), Ok(Response::Rejected(_)), "{status}");
        }
        assert_matches!(classify(429), Ok(Response::Throttled(_)));
        assert_matches!(classify(401), Err(error) if error.kind == ConnectorErrorKind::Unauthorized);
    }

    #[test]
    fn retry_after_is_read_in_both_forms_by_the_servers_clock_and_capped() {
        let seconds = |value| {
            let headers = [
                ("retry-after", value),
                ("date", "Sun, 06 Nov 1994 08:49:37 GMT"),
            ];
            build_response(429, &headers)
                .parse_retry_after()
                .map(|d| d.as_secs())
        };
        assert_eq!(seconds("7"), Some(7));
        assert_eq!(seconds("Sun, 06 Nov 1994 08:50:00 GMT"), Some(23));
        assert_eq!(seconds("99999999999"), Some(3600));
        assert_eq!(seconds("soon"), None);
    }
}
