//! The one connection to a login node, which all of that cluster's runs share.

use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use bytes::Bytes;
use fabrun_protocol::frame;
use fabrun_protocol::job::Variables;
use fabrun_protocol::login_agent::{Answer, Request, Site};
use fabrun_providers::{AgentProcess, ConnectError, Dialer, LoginNode, Route};
use tokio::io::AsyncWriteExt;
use tokio::sync::{mpsc, oneshot};

use super::queue::Queue;

/// How much of a file goes into one call.
pub const TRANSFER_BYTES: u64 = 2 << 20;
/// Slurm's commands retry for about a minute when slurmctld is down.
const CALL_TIMEOUT: Duration = Duration::from_secs(180);
/// For this long after a failed login, other runs get the same error instead of retrying.
const FAILURE_SHARING: Duration = Duration::from_millis(400);

pub struct LoginAgents {
    dialer: Arc<Dialer>,
    known: Mutex<HashMap<LoginNode, Arc<LoginAgent>>>,
}

impl LoginAgents {
    pub(crate) fn new(dialer: Arc<Dialer>) -> Self {
        Self { dialer, known: Mutex::default() }
    }

    pub fn at(&self, from: &LoginNode) -> Arc<LoginAgent> {
        let new = || {
            let route = Route::Slurm { from: from.clone(), srun: Vec::new() };
            let dialer = self.dialer.clone();
            Arc::new(LoginAgent { dialer, route, connection: Default::default(), queue: Queue::default() })
        };
        let mut known = self.known.lock().expect("no holder of this lock panics");
        known.entry(from.clone()).or_insert_with(new).clone()
    }
}

type Dialled = Result<Arc<Connection>, (Instant, ConnectError)>;

pub struct LoginAgent {
    dialer: Arc<Dialer>,
    route: Route,
    connection: tokio::sync::Mutex<Option<Dialled>>,
    pub(super) queue: Queue,
}

type Callers = HashMap<u64, oneshot::Sender<(Answer, Bytes)>>;

struct Connection {
    site: Site,
    frames: mpsc::UnboundedSender<Vec<u8>>,
    last_number: AtomicU64,
    /// `None` once the connection has ended.
    callers: Mutex<Option<Callers>>,
}

impl Connection {
    fn callers(&self) -> MutexGuard<'_, Option<Callers>> {
        self.callers.lock().expect("no holder of this lock panics")
    }

    async fn open(
        AgentProcess { mut input, output, mut exit, .. }: AgentProcess,
    ) -> Result<Arc<Self>, ConnectError> {
        let mut answers = frame::Reader::<_, (u64, Answer)>::new(output);
        let Ok(Ok(Some(((_, Answer::Hello(site)), _)))) =
            tokio::time::timeout(CALL_TIMEOUT, answers.next()).await
        else {
            return Err(fabrun_host::openssh::explain(&exit.final_errors().await));
        };
        if site.srun.is_none() {
            return Err(ConnectError::lasting("it has no `srun` on its PATH, even after its login scripts"));
        }
        let (frames, mut queued) = mpsc::unbounded_channel::<Vec<u8>>();
        let callers = Mutex::new(Some(Callers::new()));
        let connection = Arc::new(Self { site, frames, last_number: AtomicU64::new(0), callers });
        let weak = Arc::downgrade(&connection);
        tokio::spawn(async move {
            let send = async {
                while let Some(frame) = queued.recv().await {
                    input.write_all(&frame).await.ok()?;
                }
                None::<()>
            };
            let receive = async {
                while let Ok(Some(((number, answer), payload))) = answers.next().await {
                    let caller = weak.upgrade()?.callers().as_mut()?.remove(&number);
                    let _ = caller.map(|caller| caller.send((answer, payload)));
                }
                None::<()>
            };
            tokio::select! {
                _ = send => {}
                _ = receive => {}
            }
            if let Some(connection) = weak.upgrade() {
                *connection.callers() = None;
            }
            drop(exit);
        });
        Ok(connection)
    }
}

pub(super) fn failure_of(answer: Answer) -> ConnectError {
    ConnectError::transient(match answer {
        Answer::Refused(said) | Answer::Failed(said) => {
            said.lines().last().unwrap_or("a command failed").to_owned()
        }
        _ => "one of Slurm's commands is missing".into(),
    })
}

impl LoginAgent {
    async fn connection(&self) -> Result<Arc<Connection>, ConnectError> {
        let mut known = self.connection.lock().await;
        match &*known {
            Some(Ok(connection)) if connection.callers().is_some() => return Ok(connection.clone()),
            Some(Err((at, failure))) if at.elapsed() < FAILURE_SHARING => return Err(failure.clone()),
            _ => {}
        }
        let opened =
            async { Connection::open(self.dialer.dial(&self.route, "desk", &[]).await?).await }.await;
        *known = Some(opened.clone().map_err(|failure| (Instant::now(), failure)));
        opened
    }

    pub(super) async fn site(&self) -> Result<Site, ConnectError> {
        Ok(self.connection().await?.site.clone())
    }

    pub(super) async fn call(
        &self,
        request: Request,
        payload: &[u8],
    ) -> Result<(Answer, Bytes), ConnectError> {
        let (connection, (caller, answer)) = (self.connection().await?, oneshot::channel());
        let number = connection.last_number.fetch_add(1, Ordering::Relaxed) + 1;
        connection.callers().as_mut().map(|callers| callers.insert(number, caller));
        let _ = connection.frames.send(frame::encode(&(number, request), payload));
        match tokio::time::timeout(CALL_TIMEOUT, answer).await {
            Ok(answered) => {
                answered.map_err(|_| ConnectError::transient("the connection to the login node was lost"))
            }
            Err(_) => {
                *connection.callers() = None;
                Err(ConnectError::transient("the login node has stopped answering"))
            }
        }
    }

    /// The answer's payload, or `None` if what was asked for is not there.
    pub(super) async fn fetch(
        &self,
        request: Request,
        payload: &[u8],
    ) -> Result<Option<Bytes>, ConnectError> {
        match self.call(request, payload).await? {
            (Answer::Done, bytes) => Ok(Some(bytes)),
            (Answer::Missing, _) => Ok(None),
            (answer, _) => Err(failure_of(answer)),
        }
    }

    pub(super) async fn read(&self, path: String) -> Result<Option<Bytes>, ConnectError> {
        self.fetch(Request::Read { path, offset: 0, length: 24 * TRANSFER_BYTES }, &[]).await
    }

    /// The inner error comes from the disk.
    pub(super) async fn write(
        &self,
        path: String,
        offset: u64,
        bytes: &[u8],
    ) -> Result<Result<(), String>, ConnectError> {
        Ok(match self.call(Request::Write { path, offset }, bytes).await?.0 {
            Answer::Failed(why) => Err(why),
            _ => Ok(()),
        })
    }

    pub(super) async fn run(&self, words: &[&str]) -> Result<(Answer, Bytes), ConnectError> {
        let words = words.iter().map(ToString::to_string).collect();
        self.call(Request::Run { words, env: Variables::new() }, &[]).await
    }

    /// What a command prints if it succeeds.
    pub(super) async fn output(&self, words: &[&str]) -> Result<String, ConnectError> {
        match self.run(words).await? {
            (Answer::Done, bytes) => Ok(String::from_utf8_lossy(&bytes).into_owned()),
            (answer, _) => Err(failure_of(answer)),
        }
    }
}
