//! What one replica tells the others: hashes and counts, and no text.
//!
//! These types are a stored format. Any change to them, or to how a prompt is hashed, raises [`Update::VERSION`].

use serde::{Deserialize, Serialize};

use crate::affinity::responses::ResponseId;
use crate::cost::speed::Sample;
use crate::index::approximate::IndexRecap;
use crate::index::packed::PackedPrompt;
use crate::{ConversationId, Ending, Role, Seconds};

/// Names one run of one replica.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct ReplicaId(pub u64);

/// One thing that a scheduler has done or knows.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Update(pub(super) Change);

/// A leg's number in the replica that owns it.
pub(super) type LegNumber = u64;
/// The hash of an endpoint's name and address, which is the same in every replica.
pub(crate) type EndpointKey = u64;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) enum Change {
    Held(HeldLeg),
    Placed {
        leg: PlacedLeg,
        prompt: PackedPrompt,
        conversation: Option<ConversationId>,
        /// Whether the endpoint is the conversation's home.
        is_home: bool,
    },
    PrefillStarted(LegNumber),
    FirstToken(LegNumber, Option<Sample>),
    /// A held or placed leg is over.
    Ended {
        leg: LegNumber,
        ending: Ending,
        split: bool,
        timing: Option<Sample>,
    },
    /// All legs that the replica has open. It mends whatever lost updates have left wrong.
    RollCall {
        placed: Vec<PlacedLeg>,
        held: Vec<LegNumber>,
    },
    Bound(ConversationId, EndpointKey),
    Stored(ResponseId, EndpointKey),
    /// A recap of what an endpoint holds, and of its latest timings.
    Endpoint {
        key: EndpointKey,
        index: IndexRecap,
        timings: Vec<Sample>,
    },
    /// A recap of the homes of conversations and sessions, oldest first, each with the seconds since it was bound.
    Homes(Vec<(ConversationId, EndpointKey, u32)>),
    /// A recap of the holders of stored responses, newest first.
    Holders(Vec<(ResponseId, EndpointKey)>),
    /// The leg that has just been placed loads and pulls so many of its cached tokens.
    Fetching {
        leg: LegNumber,
        offloaded: u32,
        pulled: u32,
        source: Option<EndpointKey>,
    },
    /// The keys of prefixes and spans that were handed over, each with its heir.
    Moved(Vec<(u64, EndpointKey)>),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct HeldLeg {
    pub number: LegNumber,
    /// The endpoint that was best for it. A replica that lacks this one serves another fleet.
    pub endpoint: EndpointKey,
    pub role: Role,
    pub prompt: PackedPrompt,
    pub conversation: Option<ConversationId>,
    pub model_hash: Option<u64>,
    pub tenant_hash: String,
    pub priority: i64,
    pub streamed: bool,
    /// Its head start in the queue, and its replica's reserve for conversations. The peers take both as they are, so
    /// that all agree on which leg is next.
    pub head_start: Seconds,
    pub reserve: f64,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(super) struct PlacedLeg {
    pub number: LegNumber,
    pub endpoint: EndpointKey,
    pub role: Role,
    pub tokens: u32,
    pub uncached: u32,
    /// What it adds to its pod's tokens in flight.
    pub load: u32,
    pub priority: i64,
    pub streamed: bool,
    /// Whether its prompt is being computed, and a first token will show the end of that.
    pub is_prefilling: bool,
    pub is_answered: bool,
}

impl Update {
    /// The version of the serialized form.
    pub const VERSION: u32 = 1;

    /// About how many bytes it takes.
    pub fn bytes(&self) -> usize {
        size_of::<Self>()
            + match &self.0 {
                Change::Held(HeldLeg { prompt, .. }) | Change::Placed { prompt, .. } => prompt.bytes(),
                Change::RollCall { placed, held } => size_of_val(&placed[..]) + size_of_val(&held[..]),
                Change::Endpoint { index, timings, .. } => index.bytes() + size_of_val(&timings[..]),
                Change::Homes(homes) => size_of_val(&homes[..]),
                Change::Holders(holders) => size_of_val(&holders[..]),
                Change::Bound(..) | Change::Stored(..) | Change::Fetching { .. } => 0,
                Change::Moved(moves) => size_of_val(&moves[..]),
                Change::PrefillStarted(_) | Change::FirstToken(..) | Change::Ended { .. } => 0,
            }
    }
}
