//! Asks the API server who a bearer token is, and whether they may read a path.

use http::{Method, StatusCode};
use serde_json::{Value, json};

use super::{Cluster, KubeError};

impl Cluster {
    /// 200, 401 or 403.
    pub async fn review(&self, token: &str, path: &str) -> Result<StatusCode, KubeError> {
        let question = json!({"spec": {"token": token}});
        let answer: Value =
            self.call(Method::POST, "/apis/authentication.k8s.io/v1/tokenreviews", Some(&question)).await?;
        if answer["status"]["authenticated"] != true {
            return Ok(StatusCode::UNAUTHORIZED);
        }
        let user = &answer["status"]["user"];
        let question = json!({"spec": {
            "user": user["username"],
            "uid": user["uid"],
            "groups": user["groups"],
            "extra": user["extra"],
            "nonResourceAttributes": {"path": path, "verb": "get"},
        }});
        let reviews = "/apis/authorization.k8s.io/v1/subjectaccessreviews";
        let answer: Value = self.call(Method::POST, reviews, Some(&question)).await?;
        Ok(if answer["status"]["allowed"] == true { StatusCode::OK } else { StatusCode::FORBIDDEN })
    }
}
