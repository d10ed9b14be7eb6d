//! The other end of a webhook.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use aws_lc_rs::hmac;
use axum::extract::State;
use axum::http::{HeaderMap, StatusCode};
use serde_json::Value;

use crate::{serve, wait_for};

const SECRET: &str = "shared with the receiver";

#[derive(Default)]
pub struct Inbox {
    pub is_down: AtomicBool,
    pub tries: AtomicUsize,
    deliveries: Mutex<Vec<Value>>,
}

pub struct Receiver {
    pub inbox: Arc<Inbox>,
    /// The lines of `config.yml` that lead here.
    pub setting: String,
    _runtime: tokio::runtime::Runtime,
}

/// Takes only what is signed.
async fn receive(State(inbox): State<Arc<Inbox>>, headers: HeaderMap, body: String) -> StatusCode {
    let signature = hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, SECRET.as_bytes()), body.as_bytes());
    let expected: String = signature.as_ref().iter().map(|byte| format!("{byte:02x}")).collect();
    let is_down = inbox.is_down.load(Ordering::SeqCst);
    inbox.tries.fetch_add(1, Ordering::SeqCst);
    if is_down {
        return StatusCode::SERVICE_UNAVAILABLE;
    }
    assert_eq!(headers["fabrun-signature"], format!("sha256={expected}"));
    inbox.deliveries.lock().unwrap().push(serde_json::from_str(&body).unwrap());
    StatusCode::NO_CONTENT
}

impl Receiver {
    pub fn start() -> Self {
        let inbox = Arc::default();
        let router =
            axum::Router::new().route("/hook", axum::routing::post(receive)).with_state(Arc::clone(&inbox));
        let (url, runtime) = serve(router);
        let setting = format!("webhooks: [{{url: '{url}/hook', secret: {SECRET}}}]\n");
        Self { inbox, setting, _runtime: runtime }
    }

    /// All that has come, once that is at least `count` events. One that has come twice counts once.
    #[track_caller]
    pub fn wait_for(&self, count: usize) -> Vec<Value> {
        wait_for("a webhook", || {
            let mut deliveries = self.inbox.deliveries.lock().unwrap().clone();
            deliveries.dedup_by_key(|delivery| delivery["id"].clone());
            (deliveries.len() >= count).then_some(deliveries)
        })
    }
}
