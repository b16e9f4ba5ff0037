//! A client is one TCP connection. Its calls find it in their extensions, and it ends with the socket.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use futures::{Stream, stream};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::{TcpListener, TcpStream};
use tonic::transport::server::Connected;

use super::clients::{Client, Clients};

/// Such a failure is mostly for lack of file descriptors, which passes.
const PAUSE_AFTER_FAILURE: Duration = Duration::from_millis(100);

pub(super) struct Connection {
    socket: TcpStream,
    client: Arc<Client>,
    clients: Arc<Clients>,
}

pub(super) fn accepted(listener: TcpListener, clients: Arc<Clients>) -> impl Stream<Item = io::Result<Connection>> {
    stream::unfold((listener, clients), async |(listener, clients)| {
        loop {
            match listener.accept().await.and_then(|(socket, peer)| socket.set_nodelay(true).map(|()| (socket, peer))) {
                Ok((socket, peer)) if let Some(client) = clients.admit(peer) => {
                    return Some((Ok(Connection { socket, client, clients: clients.clone() }), (listener, clients)));
                }
                Ok((_, peer)) => tracing::warn!(%peer, "a connection past the limit is closed"),
                Err(error) => {
                    tracing::warn!(%error, "cannot accept a connection");
                    tokio::time::sleep(PAUSE_AFTER_FAILURE).await;
                }
            }
        }
    })
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.clients.dismiss(&self.client);
    }
}

impl Connected for Connection {
    type ConnectInfo = Arc<Client>;

    fn connect_info(&self) -> Arc<Client> {
        self.client.clone()
    }
}

impl AsyncRead for Connection {
    fn poll_read(mut self: Pin<&mut Self>, context: &mut Context<'_>, to: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_read(context, to)
    }
}

impl AsyncWrite for Connection {
    fn poll_write(mut self: Pin<&mut Self>, context: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.socket).poll_write(context, bytes)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        parts: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.socket).poll_write_vectored(context, parts)
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_shutdown(context)
    }
}
