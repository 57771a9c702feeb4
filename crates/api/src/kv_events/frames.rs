//! The frames of the live stream and of a replay.

use bytes::Bytes;

const END_OF_REPLAY: u64 = u64::MAX;

/// One numbered [`super::Batch`], still encoded. A publisher counts from 0.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Message {
    pub topic: Bytes,
    pub sequence: u64,
    pub payload: Bytes,
}

impl Message {
    pub fn from_frames(frames: &[Bytes]) -> Option<Self> {
        let [topic, sequence, payload] = frames else { return None };
        let sequence = read_number(sequence).filter(|&sequence| sequence != END_OF_REPLAY)?;
        Some(Self { topic: topic.clone(), sequence, payload: payload.clone() })
    }

    pub fn frames(&self) -> Vec<Bytes> {
        vec![self.topic.clone(), number(self.sequence), self.payload.clone()]
    }

    /// The `HOST:PORT` of a topic in llm-d's form, `kv@HOST:PORT@MODEL`.
    pub fn publisher(&self) -> Option<&str> {
        str::from_utf8(&self.topic).ok()?.strip_prefix("kv@")?.split('@').next()
    }
}

/// Asks for every batch from `start` on that the publisher still has.
pub fn replay_request(start: u64) -> Vec<Bytes> {
    vec![Bytes::new(), number(start)]
}

/// Reads a [`replay_request`].
pub fn replay_start(frames: &[Bytes]) -> Option<u64> {
    let [_, start] = frames else { return None };
    read_number(start)
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ReplayReply {
    Message(Message),
    End,
}

impl ReplayReply {
    /// SGLang and older vLLM send no topic.
    pub fn from_frames(frames: &[Bytes]) -> Option<Self> {
        let ([_, topic, sequence, payload] | [topic, sequence, payload]) = frames else { return None };
        Some(match read_number(sequence)? {
            END_OF_REPLAY => Self::End,
            sequence => Self::Message(Message { topic: topic.clone(), sequence, payload: payload.clone() }),
        })
    }

    pub fn frames(&self) -> Vec<Bytes> {
        match self {
            Self::Message(message) => [vec![Bytes::new()], message.frames()].concat(),
            Self::End => vec![Bytes::new(), Bytes::new(), number(END_OF_REPLAY), Bytes::new()],
        }
    }
}

fn number(value: u64) -> Bytes {
    Bytes::copy_from_slice(&value.to_be_bytes())
}

fn read_number(frame: &[u8]) -> Option<u64> {
    frame.try_into().ok().map(u64::from_be_bytes)
}
