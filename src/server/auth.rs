//! The token that each call must carry.

use std::io;
use std::sync::Arc;

use base64::Engine as _;
use base64::prelude::BASE64_STANDARD_NO_PAD;
use subtle::ConstantTimeEq;
use tonic::metadata::AsciiMetadataValue;
use tonic::service::Interceptor;
use tonic::{Request, Status};

#[derive(Clone)]
pub(crate) struct Token(Option<Arc<str>>);

/// A bearer token, or the password of any user.
fn presented(header: &str) -> Option<Vec<u8>> {
    let (scheme, value) = header.split_once(' ')?;
    if scheme.eq_ignore_ascii_case("basic") {
        let pair = BASE64_STANDARD_NO_PAD.decode(value.trim_end_matches('=')).ok()?;
        return pair.splitn(2, |&byte| byte == b':').nth(1).map(<[u8]>::to_vec);
    }
    scheme.eq_ignore_ascii_case("bearer").then(|| value.into())
}

impl Token {
    pub fn new(token: Option<&str>) -> io::Result<Token> {
        match token.map(str::trim).filter(|token| !token.is_empty()) {
            Some(token) if !token.bytes().all(|byte| byte.is_ascii_graphic()) => {
                Err(io::Error::other("the token may have only ASCII letters, digits and punctuation"))
            }
            token => Ok(Token(token.map(Arc::from))),
        }
    }

    pub fn is_needed(&self) -> bool {
        self.0.is_some()
    }

    /// What a client that has logged in with a password is to send from then on.
    pub fn as_header(&self) -> Option<AsciiMetadataValue> {
        let mut header =
            AsciiMetadataValue::try_from(format!("Bearer {}", self.0.as_deref().unwrap_or("none"))).ok()?;
        header.set_sensitive(true);
        Some(header)
    }
}

impl Interceptor for Token {
    fn call(&mut self, request: Request<()>) -> Result<Request<()>, Status> {
        let Some(token) = &self.0 else { return Ok(request) };
        let headers = request.metadata().get_all("authorization");
        if headers
            .iter()
            .filter_map(|header| presented(header.to_str().ok()?))
            .any(|given| given.ct_eq(token.as_bytes()).into())
        {
            return Ok(request);
        }
        tracing::warn!("a call without the right token is refused");
        Err(Status::unauthenticated("send the server's token as `authorization: Bearer <token>`, or as a password"))
    }
}
