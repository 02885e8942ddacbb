//! A real `valkey-server`.

use redis::{FromRedisValue, RedisResult};
use tokio::net::TcpStream;

use super::{Folder, Process, free_port, process::clean_command, tools};

pub struct Valkey {
    pub port: u16,
    pub process: Process,
    /// The password that [`Valkey::query`] logs in with.
    pub password: Option<String>,
    folder: Folder,
}

impl Valkey {
    pub async fn start() -> Option<Self> {
        Self::start_with("", &[]).await
    }

    /// Adds lines to the configuration file and arguments to the command.
    pub async fn start_with(config: &str, args: &[&str]) -> Option<Self> {
        let (program, folder, port) = (tools::find("valkey-server")?, Folder::new(), free_port());
        let config = format!("bind 127.0.0.1\nport {port}\ndir {}\n{config}\n", folder.root());
        let password = config.lines().find_map(|line| line.strip_prefix("requirepass "));
        let mut command = clean_command(program, &folder);
        command.arg(folder.write("valkey.conf", &config)).args(args);
        folder.write("cache.key", std::array::from_fn::<_, 32, _>(|_| fastrand::u8(..)));

        let (process, password) = (Process::spawn(command), password.map(str::to_owned));
        let mut valkey = Self { port, process, password, folder };
        valkey.ready().await;
        Some(valkey)
    }

    pub fn stop(&mut self) {
        self.process.kill();
    }

    /// Comes back on the same port, without its data.
    pub async fn restart(&mut self) {
        self.process.respawn();
        self.ready().await;
    }

    /// `127.0.0.1:PORT`.
    pub fn host(&self) -> String {
        format!("127.0.0.1:{}", self.port)
    }

    pub fn url(&self) -> String {
        format!("redis://{}", self.host())
    }

    /// A file of random bytes for `--cache-key-file`.
    pub fn key_file(&self) -> String {
        self.folder.path("cache.key")
    }

    /// Runs one command on a new connection.
    pub fn try_query<T: FromRedisValue>(&self, words: &[impl AsRef<[u8]>]) -> RedisResult<T> {
        let login = self.password.as_ref().map(|password| format!(":{password}@"));
        let url = format!("redis://{}{}", login.unwrap_or_default(), self.host());
        let words: Vec<_> = words.iter().map(AsRef::as_ref).collect();
        redis::Cmd::new().arg(words).query(&mut redis::Client::open(url)?.get_connection()?)
    }

    #[track_caller]
    pub fn query<T: FromRedisValue>(&self, words: &[impl AsRef<[u8]>]) -> T {
        self.try_query(words).unwrap()
    }

    /// An uncompressed snapshot of all data.
    pub fn dump(&self) -> Vec<u8> {
        self.query::<()>(&["CONFIG", "SET", "rdbcompression", "no"]);
        self.query::<()>(&["SAVE"]);
        let path = self.folder.path("dump.rdb");
        let dump = std::fs::read(&path).unwrap();
        std::fs::remove_file(path).unwrap();
        dump
    }

    async fn ready(&mut self) {
        let host = self.host();
        self.process.wait_for(async |_| TcpStream::connect(&host).await.ok()).await;
    }
}
