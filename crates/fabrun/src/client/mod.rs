//! Talks to the server, and starts one when there is none.

mod launch;
mod team;

use std::fmt;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow};
use bytes::Bytes;
use fabrun_host::job_shell::JobShell;
use fabrun_host::socket;
use fabrun_protocol::api::{
    ErrorBody, LogEvent, LogRequest, PREFIX, RunView, SSH_AGENT_HEADER, STANDBY_HEADER, ServerInfo, Upload,
};
use fabrun_protocol::frame;
use fabrun_server::Home;
use fabrun_spec::{Problem, ServerConfig};
use futures_util::TryStreamExt;
use http_body_util::combinators::BoxBody;
use http_body_util::{BodyExt, Full, StreamBody};
use hyper::body::{Frame, Incoming};
use hyper::header::{AUTHORIZATION, CONNECTION, CONTENT_TYPE, HOST, HeaderValue, UPGRADE};
use hyper::upgrade::Upgraded;
use hyper::{Method, Request, Response, StatusCode};
use hyper_util::rt::TokioIo;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::{AsyncRead, AsyncSeekExt};
use tokio_util::io::{ReaderStream, StreamReader};

use self::team::{Stream, Team};

const TRIES: usize = 4;

type Body = BoxBody<Bytes, std::io::Error>;
pub type LogStream = frame::Reader<Box<dyn AsyncRead + Unpin>, LogEvent>;

/// The server could not be reached, or went away in the middle of an answer.
#[derive(Debug)]
pub struct Disconnected;

impl fmt::Display for Disconnected {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("the connection to the server was lost")
    }
}

impl std::error::Error for Disconnected {}

/// Why a server that answers counts as [`Disconnected`].
#[derive(Debug)]
struct Standby;

impl fmt::Display for Standby {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("it stands by")
    }
}

impl std::error::Error for Standby {}

/// A name as one part of a path.
pub fn segment(name: &str) -> impl fmt::Display {
    utf8_percent_encode(if name.is_empty() { " " } else { name }, NON_ALPHANUMERIC)
}

#[derive(Clone)]
pub struct Client {
    pub home: Home,
    /// Unset for this user's own server.
    team: Option<Arc<Team>>,
}

impl Client {
    /// For a server that may not be running.
    pub fn from_env() -> Result<Self> {
        Ok(Self { team: Team::from_env()?.map(Arc::new), ..Self::own()? })
    }

    /// For the server in `FABRUN_HOME`, whatever `FABRUN_SERVER` says.
    pub fn own() -> Result<Self> {
        Ok(Self { home: Home::from_env()?, team: None })
    }

    pub async fn connect(project: Option<&str>) -> Result<Self> {
        let client = Self::from_env()?;
        if let Some(team) = &client.team {
            let own = client.find_active(team).await?.project;
            project.zip(own).map_or(Ok(()), |(name, own)| ServerConfig::check_project_is(&own, name))?;
            return Ok(client);
        }
        if let Some(project) = project {
            client.home.config()?.check_project(project)?;
        }
        client.ensure_server().await?;
        Ok(client)
    }

    /// Of the team's server that is in use.
    pub fn team_url(&self) -> Option<&str> {
        Some(&self.team.as_ref()?.address().url)
    }

    pub async fn ensure_server(&self) -> Result<()> {
        match &self.team {
            Some(team) => self.find_active(team).await.map(drop),
            None => self.ensure_own_server().await,
        }
    }

    async fn ask_server_info(&self) -> Result<ServerInfo> {
        read_json(self.send(Method::GET, "/server", Body::default(), &[]).await?).await
    }

    /// Starts no server.
    pub async fn server_info(&self) -> Option<ServerInfo> {
        self.ask_server_info().await.ok()
    }

    /// Every request can be repeated safely, so one whose server went away is sent to a new one.
    async fn persist<T>(&self, request: impl AsyncFn() -> Result<T>) -> Result<T> {
        for _ in 1..TRIES {
            match request().await {
                Err(error) if error.is::<Disconnected>() => self.ensure_server().await?,
                result => return result,
            }
        }
        request().await
    }

    pub async fn get<T: DeserializeOwned>(&self, path: &str) -> Result<T> {
        self.persist(async || read_json(self.send(Method::GET, path, Body::default(), &[]).await?).await)
            .await
    }

    pub async fn call<T: DeserializeOwned>(
        &self,
        method: Method,
        path: &str,
        body: &impl Serialize,
    ) -> Result<T> {
        self.persist(async || read_json(self.send_json(method.clone(), path, body).await?).await).await
    }

    pub async fn post<T: DeserializeOwned>(&self, path: &str, body: &impl Serialize) -> Result<T> {
        self.call(Method::POST, path, body).await
    }

    pub async fn run(&self, name_or_id: &str) -> Result<RunView> {
        self.get(&format!("/runs/{}", segment(name_or_id))).await
    }

    pub async fn upload(&self, file: std::fs::File) -> Result<Upload> {
        self.persist(async || {
            let mut file = tokio::fs::File::from_std(file.try_clone()?);
            file.rewind().await?;
            let body = BodyExt::boxed(StreamBody::new(
                ReaderStream::with_capacity(file, frame::CHUNK_BYTES).map_ok(Frame::data),
            ));
            read_json(
                self.send(Method::POST, "/uploads", body, &[(CONTENT_TYPE, "application/octet-stream")])
                    .await?,
            )
            .await
        })
        .await
    }

    pub async fn logs(&self, run: &RunView, request: &LogRequest) -> Result<LogStream> {
        let response = self.send_json(Method::POST, &format!("/runs/{}/logs", run.id), request).await?;
        let chunks = response.into_body().into_data_stream().map_err(std::io::Error::other);
        Ok(frame::Reader::new(Box::new(StreamReader::new(chunks))))
    }

    /// A stream to the job's own SSH server.
    pub async fn shell_stream(&self, run: &str, rank: u32) -> Result<TokioIo<Upgraded>> {
        let path = format!("/runs/{}/jobs/{rank}/shell", segment(run));
        let response = self
            .send(Method::GET, &path, Body::default(), &[(CONNECTION, "upgrade"), (UPGRADE, "ssh")])
            .await?;
        Ok(TokioIo::new(hyper::upgrade::on(response).await.context(Disconnected)?))
    }

    pub async fn shell(&self, run: &str, rank: u32) -> Result<JobShell> {
        JobShell::connect(self.shell_stream(run, rank).await?, None).await.context("cannot reach the job")
    }

    async fn send_json(
        &self,
        method: Method,
        path: &str,
        body: &impl Serialize,
    ) -> Result<Response<Incoming>> {
        let body = Full::new(serde_json::to_vec(body)?.into()).map_err(|never| match never {}).boxed();
        self.send(method, path, body, &[(CONTENT_TYPE, "application/json")]).await
    }

    async fn send(
        &self,
        method: Method,
        path: &str,
        body: Body,
        headers: &[(hyper::header::HeaderName, &str)],
    ) -> Result<Response<Incoming>> {
        let mut request = Request::builder().method(method).uri(format!("{PREFIX}{path}"));
        for (name, value) in headers {
            request = request.header(name, *value);
        }
        let stream: Box<dyn Stream> = if let Some(team) = &self.team {
            request =
                request.header(HOST, &team.address().authority).header(AUTHORIZATION, &team.authorization);
            team.connect().await?
        } else {
            let agent = std::env::var_os("SSH_AUTH_SOCK").filter(|path| std::path::Path::new(path).exists());
            if let Some(value) = agent.and_then(|path| HeaderValue::from_bytes(path.as_encoded_bytes()).ok())
            {
                request = request.header(SSH_AGENT_HEADER, value);
            }
            request = request.header(HOST, "localhost");
            Box::new(socket::connect(&self.home.socket()).context(Disconnected)?)
        };
        let (mut sender, connection) =
            hyper::client::conn::http1::handshake(TokioIo::new(stream)).await.context(Disconnected)?;
        tokio::spawn(connection.with_upgrades());
        let response = sender.send_request(request.body(body)?).await.context(Disconnected)?;
        let status = response.status();
        if status.is_success() || status.is_informational() {
            return Ok(response);
        }
        if response.headers().contains_key(STANDBY_HEADER) {
            return Err(Standby).context(Disconnected);
        }
        let body = response.into_body().collect().await.context(Disconnected)?.to_bytes();
        Err(match serde_json::from_slice(&body) {
            Ok(ErrorBody { error, fix: Some(fix), .. }) if status.is_server_error() => {
                anyhow!("{error}; {fix}")
            }
            Ok(ErrorBody { error, fix: Some(fix), key }) => Problem { message: error, fix, key }.into(),
            Ok(ErrorBody { error, .. }) => anyhow!(error),
            Err(_) if (StatusCode::BAD_GATEWAY..=StatusCode::GATEWAY_TIMEOUT).contains(&status) => {
                anyhow!("a proxy answers {status}").context(Disconnected)
            }
            Err(_) => anyhow!("the server answered {status}: {:.300}", String::from_utf8_lossy(&body)),
        })
    }
}

async fn read_json<T: DeserializeOwned>(response: Response<Incoming>) -> Result<T> {
    let body = response.into_body().collect().await.context(Disconnected)?.to_bytes();
    serde_json::from_slice(&body)
        .context("the server's answer is not understood; it may be of another version, or not fabrun's")
}
