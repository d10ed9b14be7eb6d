//! Keeps a session's cookie from jobs. A browser sends a cookie to every port of its host, and so to a
//! job's forwarded one, but only under the cookie's path. Over plain HTTP, each session therefore has its
//! pages under a path of its own, which no job can guess.

use axum::body::Body;
use axum::extract::Request;
use axum::http::{HeaderValue, StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use fabrun_host::digest;

const START: &str = "/s/";
const DIGITS: usize = 20;

pub fn of(session: &str) -> String {
    format!("{START}{}", &digest::of_bytes(format!("path {session}").as_bytes())[..DIGITS])
}

/// The session's path that `target` starts with, and the rest.
pub fn split(target: &str) -> Option<(&str, &str)> {
    let (path, rest) = target.split_at_checked(START.len() + DIGITS)?;
    let is_one = path.strip_prefix(START)?.bytes().all(|digit| digit.is_ascii_hexdigit());
    (is_one && rest.starts_with('/') && !rest.starts_with("/api/")).then_some((path, rest))
}

/// For the handler that removes the cookie.
#[derive(Clone)]
pub struct SessionPath(pub String);

/// Takes the session's path off a request, and puts it before every link in the answer.
pub async fn unwrap(mut request: Request, next: Next) -> Response {
    let target = request.uri().path_and_query().map_or("", |target| target.as_str());
    let Some((path, Ok(rest))) = split(target).map(|(path, rest)| (path.to_owned(), rest.parse())) else {
        return next.run(request).await;
    };
    *request.uri_mut() = rest;
    request.extensions_mut().insert(SessionPath(path.clone()));
    let (mut head, body) = next.run(request).await.into_parts();
    let location = head.headers.get(header::LOCATION).and_then(|value| value.to_str().ok());
    let moved = location
        .filter(|target| split(target).is_none())
        .map(|target| HeaderValue::try_from(format!("{path}{target}")));
    if let Some(Ok(location)) = moved {
        head.headers.insert(header::LOCATION, location);
    }
    if !head.headers.get(header::CONTENT_TYPE).is_some_and(|kind| kind.as_bytes().starts_with(b"text/html")) {
        return Response::from_parts(head, body);
    }
    let Ok(page) = axum::body::to_bytes(body, usize::MAX).await else {
        return StatusCode::INTERNAL_SERVER_ERROR.into_response();
    };
    // maud escapes the quotes in text, so these can only be attributes.
    let moved = |page: String, name| page.replace(&format!(" {name}=\"/"), &format!(" {name}=\"{path}/"));
    let page = ["href", "action", "data-stream"]
        .into_iter()
        .fold(String::from_utf8_lossy(&page).into_owned(), moved);
    head.headers.remove(header::CONTENT_LENGTH);
    Response::from_parts(head, Body::from(page))
}
