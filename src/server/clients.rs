//! What the server holds for its clients, and for how long.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};

use datafusion::arrow::array::RecordBatch;
use parking_lot::Mutex;
use prost::bytes::Bytes;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio_util::sync::CancellationToken;
use tonic::Status;
use warpframe_sql::{Prepared, Response, Session};

use super::Options;

/// Of prepared statements, and of unread results, for each connection.
const MOST_KEPT: usize = 1000;
/// A client that has just been given a ticket is about to use it.
const TICKET_GRACE: Duration = Duration::from_secs(1);
const DRAIN_POLL: Duration = Duration::from_millis(20);

/// It cannot be guessed.
type Id = [u8; 16];

pub(super) struct Clients {
    session: Session,
    connected: Mutex<HashMap<Id, Arc<Client>>>,
    statements: Arc<Semaphore>,
    is_draining: AtomicBool,
    ended: CancellationToken,
    most_connections: usize,
    most_statements: usize,
    pub idle_timeout: Duration,
    pub is_read_only: bool,
}

pub(super) struct Client {
    id: Id,
    pub peer: SocketAddr,
    /// Made by the first call that passes the check of the token.
    pub session: LazyLock<Session, Box<dyn FnOnce() -> Session + Send>>,
    /// Cancels all of its statements.
    pub gone: CancellationToken,
    prepared: Mutex<HashMap<Id, (Instant, Bound)>>,
    tickets: Mutex<HashMap<Id, Ticket>>,
}

#[derive(Clone)]
pub(super) struct Bound {
    pub statement: Prepared,
    pub parameters: Option<RecordBatch>,
}

struct Ticket {
    issued: Instant,
    /// `None` while it is being read.
    response: Option<Response>,
    cancel: CancellationToken,
}

/// A result that is being read, and can still be cancelled by its ticket.
pub(super) struct Redeemed {
    owner: Arc<Client>,
    id: Id,
    pub cancel: CancellationToken,
}

impl Drop for Redeemed {
    fn drop(&mut self) {
        self.owner.tickets.lock().remove(&self.id);
    }
}

impl Clients {
    pub fn new(session: Session, options: &Options) -> Clients {
        let most_statements = options.most_statements.min(Semaphore::MAX_PERMITS);
        Clients {
            session,
            connected: Mutex::default(),
            statements: Arc::new(Semaphore::new(most_statements)),
            is_draining: AtomicBool::new(false),
            ended: CancellationToken::new(),
            most_connections: options.most_connections,
            most_statements,
            idle_timeout: options.idle_timeout,
            is_read_only: options.read_only,
        }
    }

    pub fn admit(&self, peer: SocketAddr) -> Option<Arc<Client>> {
        let (mut connected, server) = (self.connected.lock(), self.session.clone());
        if connected.len() >= self.most_connections {
            return None;
        }
        tracing::debug!(%peer, "connected");
        let client = Arc::new(Client {
            id: rand::random(),
            peer,
            session: LazyLock::new(Box::new(move || server.connect())),
            gone: self.ended.child_token(),
            prepared: Mutex::default(),
            tickets: Mutex::default(),
        });
        connected.insert(client.id, client.clone());
        Some(client)
    }

    pub fn dismiss(&self, client: &Client) {
        tracing::debug!(peer = %client.peer, "disconnected");
        client.gone.cancel();
        self.connected.lock().remove(&client.id);
    }

    /// Leave for a new statement to run.
    pub fn begin(&self) -> Result<OwnedSemaphorePermit, Status> {
        match self.is_draining.load(Relaxed) {
            true => Err(Status::unavailable("the server is shutting down")),
            false => self.resume(),
        }
    }

    /// Leave to read the result of a statement that has begun.
    pub fn resume(&self) -> Result<OwnedSemaphorePermit, Status> {
        let busy = |_| {
            Status::resource_exhausted(format!(
                "the server runs {} statements, its limit; try again",
                self.most_statements
            ))
        };
        self.statements.clone().try_acquire_owned().map_err(busy)
    }

    /// Any connection may use a ticket, while the one that was given it lasts.
    fn owner(&self, handle: &[u8]) -> Option<(Arc<Client>, Id)> {
        let ([client, ticket], []) = handle.as_chunks() else { return None };
        Some((self.connected.lock().get::<Id>(client)?.clone(), *ticket))
    }

    pub fn redeem(&self, handle: &[u8]) -> Result<(Response, Redeemed), Status> {
        let found = self.owner(handle).and_then(|(owner, id)| {
            let (response, cancel) = {
                let mut tickets = owner.tickets.lock();
                let ticket = tickets.get_mut(&id)?;
                (ticket.response.take()?, ticket.cancel.clone())
            };
            Some((response, Redeemed { owner, id, cancel }))
        });
        found.ok_or_else(|| Status::not_found("the result has been read or cancelled, or has expired"))
    }

    /// Whether there was such a result.
    pub fn cancel(&self, handle: &[u8]) -> bool {
        let ticket = self.owner(handle).and_then(|(owner, id)| owner.tickets.lock().remove(&id));
        ticket.inspect(|ticket| ticket.cancel.cancel()).is_some()
    }

    pub fn cancel_all(&self) {
        self.ended.cancel();
    }

    fn all(&self) -> Vec<Arc<Client>> {
        self.connected.lock().values().cloned().collect()
    }

    pub async fn drain(&self) {
        self.is_draining.store(true, Relaxed);
        let is_fresh = |ticket: &Ticket| ticket.issued.elapsed() < TICKET_GRACE;
        while self.statements.available_permits() < self.most_statements
            || self.all().iter().any(|client| client.tickets.lock().values().any(is_fresh))
        {
            tokio::time::sleep(DRAIN_POLL).await;
        }
    }

    /// Never ends.
    pub async fn expire_idle_state(&self) {
        loop {
            tokio::time::sleep((self.idle_timeout / 4).max(DRAIN_POLL)).await;
            for client in self.all() {
                client.prepared.lock().retain(|_, (used, _)| used.elapsed() < self.idle_timeout);
                let is_kept =
                    |ticket: &Ticket| ticket.response.is_none() || ticket.issued.elapsed() < self.idle_timeout;
                client.tickets.lock().retain(|_, ticket| is_kept(ticket));
            }
        }
    }
}

impl Client {
    /// Many clients never fetch the result of a change, so the oldest unread one makes room.
    pub fn issue_ticket(&self, response: Response) -> Bytes {
        let (id, mut tickets) = (rand::random(), self.tickets.lock());
        if tickets.len() >= MOST_KEPT {
            let unread = tickets.iter().filter(|(_, ticket)| ticket.response.is_some());
            let oldest = unread.min_by_key(|(_, ticket)| ticket.issued).map(|(id, _)| *id);
            oldest.and_then(|id| tickets.remove(&id));
        }
        tickets
            .insert(id, Ticket { issued: Instant::now(), response: Some(response), cancel: self.gone.child_token() });
        [self.id, id].concat().into()
    }

    pub fn keep(&self, statement: Prepared) -> Result<Bytes, Status> {
        let (id, mut prepared) = (rand::random::<Id>(), self.prepared.lock());
        if prepared.len() >= MOST_KEPT {
            return Err(Status::resource_exhausted(format!(
                "a connection may have {MOST_KEPT} prepared statements; close some"
            )));
        }
        prepared.insert(id, (Instant::now(), Bound { statement, parameters: None }));
        Ok(id.to_vec().into())
    }

    /// The statement with its last parameters, which are `new` ones if there are any.
    pub fn prepared(&self, handle: &[u8], new: Option<RecordBatch>) -> Result<Bound, Status> {
        let mut prepared = self.prepared.lock();
        let missing = || Status::not_found("the prepared statement has been closed, or has expired; prepare it again");
        let (used, bound) = prepared.get_mut(handle).ok_or_else(missing)?;
        (*used, bound.parameters) = (Instant::now(), new.or(bound.parameters.take()));
        Ok(bound.clone())
    }

    pub fn close(&self, handle: &[u8]) {
        self.prepared.lock().remove(handle);
    }
}
