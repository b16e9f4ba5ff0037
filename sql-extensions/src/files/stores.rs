//! Connects to a bucket or a web server when a URL first names it.

use std::collections::HashMap;
use std::hash::{BuildHasher, RandomState};
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use datafusion::common::{Result, plan_err};
use datafusion::execution::object_store::{ObjectStoreRegistry, ObjectStoreUrl};
use object_store::aws::AmazonS3Builder;
use object_store::azure::MicrosoftAzureBuilder;
use object_store::gcp::GoogleCloudStorageBuilder;
use object_store::http::HttpBuilder;
use object_store::local::LocalFileSystem;
use object_store::memory::InMemory;
use object_store::{ClientOptions, ObjectStore, RetryConfig};
use parking_lot::Mutex;
use url::{Position, Url};

/// A server that takes no ranges must send a whole file in one response.
const HTTP_TIMEOUT: Duration = Duration::from_secs(300);
/// Rides out a passing fault, and tells of a wrong address within seconds.
const MOST_RETRIES: usize = 5;
const S3_SCHEMES: [&str; 2] = ["s3", "s3a"];
const AZURE_SCHEMES: [&str; 5] = ["az", "adl", "azure", "abfs", "abfss"];

#[derive(Debug)]
pub(crate) struct Stores {
    /// Those that the embedding program registered.
    given: Arc<dyn ObjectStoreRegistry>,
    known: Mutex<HashMap<String, Arc<dyn ObjectStore>>>,
}

impl Stores {
    pub fn after(given: Arc<dyn ObjectStoreRegistry>) -> Stores {
        Stores { given, known: Mutex::default() }
    }
}

/// Credentials come from the variables that each cloud's own tools read.
fn connect(root: &Url) -> Result<Arc<dyn ObjectStore>> {
    let (url, retry) = (root.as_str(), RetryConfig { max_retries: MOST_RETRIES, ..RetryConfig::default() });
    Ok(match root.scheme() {
        "file" => Arc::new(LocalFileSystem::new()),
        "memory" => Arc::new(InMemory::new()),
        s3 if S3_SCHEMES.contains(&s3) => {
            let mut builder = AmazonS3Builder::from_env();
            // Whoever names an http:// endpoint means it.
            let endpoints =
                ["AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT"].into_iter().flat_map(std::env::var);
            if endpoints.into_iter().any(|endpoint| endpoint.starts_with("http://")) {
                builder = builder.with_allow_http(true);
            }
            Arc::new(builder.with_url(url).with_retry(retry).build()?)
        }
        "gs" => Arc::new(GoogleCloudStorageBuilder::from_env().with_url(url).with_retry(retry).build()?),
        azure if AZURE_SCHEMES.contains(&azure) => {
            Arc::new(MicrosoftAzureBuilder::from_env().with_url(url).with_retry(retry).build()?)
        }
        "http" | "https" => {
            let options = ClientOptions::new().with_allow_http(true).with_timeout(HTTP_TIMEOUT);
            Arc::new(HttpBuilder::new().with_url(url).with_client_options(options).with_retry(retry).build()?)
        }
        other => return plan_err!("{other}:// is no known scheme; use s3, gs, az, abfss, http, https or file"),
    })
}

impl ObjectStoreRegistry for Stores {
    fn register_store(&self, url: &Url, store: Arc<dyn ObjectStore>) -> Option<Arc<dyn ObjectStore>> {
        self.known.lock().insert(url[..Position::BeforePath].into(), store)
    }

    fn get_store(&self, url: &Url) -> Result<Arc<dyn ObjectStore>> {
        let (mut stores, key) = (self.known.lock(), &url[..Position::BeforePath]);
        if !stores.contains_key(key) {
            if let Ok(store) = self.given.get_store(url) {
                return Ok(store);
            }

            stores.insert(key.into(), connect(ObjectStoreUrl::parse(key)?.as_ref())?);
        }
        Ok(stores[key].clone())
    }
}

/// Whether any process can connect to it by this name.
#[cfg(feature = "cluster")]
pub(crate) fn is_usual_store(url: &Url) -> bool {
    is_web(url) || ["file", "gs"].iter().chain(&S3_SCHEMES).chain(&AZURE_SCHEMES).any(|&scheme| scheme == url.scheme())
}

pub(super) fn is_web(url: &Url) -> bool {
    matches!(url.scheme(), "http" | "https")
}

/// The name under which DataFusion finds the URL's store. Its names have no room for a query or a
/// password, so a store that has one gets a made-up scheme.
pub(super) fn store_url(url: &Url, stores: &dyn ObjectStoreRegistry) -> Result<ObjectStoreUrl> {
    static HASHER: LazyLock<RandomState> = LazyLock::new(RandomState::new);
    if !is_web(url) || (url.query().is_none() && url.password().is_none()) {
        return ObjectStoreUrl::parse(&url[..Position::BeforePath]);
    }
    let mut root = url.clone();
    root.set_path("/");
    let host = &url[Position::BeforeHost..Position::AfterPort];
    let name = ObjectStoreUrl::parse(format!("{}-{:x}://{host}", url.scheme(), HASHER.hash_one(&root)))?;
    stores.register_store(name.as_ref(), connect(&root)?);
    Ok(name)
}

/// Undoes [`store_url`]'s made-up scheme.
pub(super) fn real_scheme(url: &Url) -> &str {
    url.scheme().split_once('-').map_or(url.scheme(), |(real, _)| real)
}

/// A web address without its password and its query, which may be a signature. `None` for other text.
pub(crate) fn without_secrets(text: &str) -> Option<String> {
    let mut url = Url::parse(text).ok().filter(is_web).filter(|url| url.query().or(url.password()).is_some())?;
    url.set_query(None);
    url.set_password(None).ok()?;
    Some(url.into())
}
