//! Builds the router and its OpenAPI document together, from each handler's own types.

use std::sync::Arc;

use axum::extract::Request;
use axum::handler::Handler;
use axum::http::{HeaderMap, Method};
use axum::middleware::{self, Next};
use axum::routing::{MethodFilter, on};
use axum::{Json, Router};
use fabrun_protocol::api::ErrorBody;
use fabrun_protocol::team::Role;
use schemars::generate::SchemaSettings;
use schemars::{JsonSchema, SchemaGenerator};
use serde_json::{Value, json};

use super::extract::{Path, Payload, Query};
use super::{ApiError, Server, Shared};
use crate::access::Caller;

pub struct Operation<'a> {
    pub json: Value,
    /// Unset where only the parameters are wanted.
    schemas: Option<&'a mut SchemaGenerator>,
}

impl Operation<'_> {
    fn add_parameter(&mut self, parameter: Value) {
        self.json["parameters"].as_array_mut().expect("it starts as a list").push(parameter);
    }

    pub fn answers(&mut self, media_type: &str, description: &str) {
        self.json["responses"]["200"] = json!({"description": description, "content": {media_type: {}}});
    }

    /// Puts a type that only a description names among the document's schemas.
    pub fn mentions<T: JsonSchema>(&mut self) {
        self.schema_of::<T>();
    }

    fn schema_of<T: JsonSchema>(&mut self) -> Option<schemars::Schema> {
        Some(self.schemas.as_mut()?.subschema_for::<T>())
    }
}

/// What an argument of a handler, or its result, adds to its operation.
pub trait Describe {
    fn describe(_: &mut Operation<'_>) {}
}

impl Describe for Shared {}
impl Describe for Caller {}
impl Describe for HeaderMap {}
impl Describe for Request {}
/// Its parameters are taken from the route.
impl<T> Describe for Path<T> {}

impl<T: JsonSchema> Describe for Query<T> {
    fn describe(operation: &mut Operation<'_>) {
        let schema =
            T::json_schema(operation.schemas.as_deref_mut().unwrap_or(&mut SchemaGenerator::default()))
                .to_value();
        for (name, mut field) in schema["properties"].as_object().cloned().unwrap_or_default() {
            let description = field.as_object_mut().and_then(|field| field.remove("description"));
            // A parameter is left out, and is never null.
            field["type"] = field["type"].get(0).unwrap_or(&field["type"]).clone();
            let description = description.unwrap_or("".into());
            operation.add_parameter(
                json!({"name": name, "in": "query", "description": description, "schema": field}),
            );
        }
    }
}

impl<T: JsonSchema> Describe for Payload<T> {
    fn describe(operation: &mut Operation<'_>) {
        let is_required =
            operation.schemas.as_mut().is_some_and(|all| T::json_schema(all).get("required").is_some());
        let content = json!({"application/json": {"schema": operation.schema_of::<T>()}});
        operation.json["requestBody"] = json!({"required": is_required, "content": content});
    }
}

impl<T: JsonSchema> Describe for Json<T> {
    fn describe(operation: &mut Operation<'_>) {
        let content = json!({"application/json": {"schema": operation.schema_of::<T>()}});
        operation.json["responses"]["200"] = json!({"description": "Done", "content": content});
    }
}

impl<T: Describe> Describe for Result<T, ApiError> {
    fn describe(operation: &mut Operation<'_>) {
        T::describe(operation);
    }
}

/// Declares a response that is not JSON, with how it is described.
macro_rules! answer {
    ($name:ident, |$operation:ident| $description:block) => {
        pub struct $name(axum::response::Response);

        impl axum::response::IntoResponse for $name {
            fn into_response(self) -> axum::response::Response {
                self.0
            }
        }

        impl super::document::Describe for $name {
            fn describe($operation: &mut super::document::Operation<'_>) $description
        }
    };
}
pub(super) use answer;

pub trait DescribedHandler<Arguments> {
    fn describe(operation: &mut Operation<'_>);
}

macro_rules! described_handlers {
    ($(($($argument:ident),*))*) => {$(
        impl<F, Answer, $($argument: Describe),*> DescribedHandler<($($argument,)*)> for F
        where
            F: FnOnce($($argument),*) -> Answer,
            Answer: Future<Output: Describe>,
        {
            fn describe(operation: &mut Operation<'_>) {
                $($argument::describe(operation);)*
                Answer::Output::describe(operation);
            }
        }
    )*};
}
described_handlers!(()(A)(A, B)(A, B, C)(A, B, C, D));

/// An operation's id, and what it does.
pub type About = (&'static str, &'static str);

/// Kept as a function, since most servers are never asked for the document.
struct Entry {
    method: Method,
    path: String,
    role: Role,
    about: About,
    describe: fn(&mut Operation<'_>),
}

#[derive(Default)]
pub struct Routes {
    router: Router<Arc<Server>>,
    entries: Vec<Entry>,
}

/// A mistyped filter that was passed over would give a wrong answer with no sign of it.
fn check_query(query: &str, describe: fn(&mut Operation<'_>)) -> anyhow::Result<()> {
    let given: Vec<(String, String)> = serde_urlencoded::from_str(query).unwrap_or_default();
    if given.is_empty() {
        return Ok(());
    }
    let mut operation = Operation { json: json!({"parameters": []}), schemas: None };
    describe(&mut operation);
    let parameters = operation.json["parameters"].as_array().into_iter().flatten();
    let known: Vec<_> = parameters.filter_map(|parameter| parameter["name"].as_str()).collect();
    let Some((name, _)) = given.iter().find(|(name, _)| !known.contains(&name.as_str())) else {
        return Ok(());
    };
    let fix = match fabrun_spec::closest(name, known.iter().copied()) {
        Some(meant) => format!("did you mean `{meant}`?"),
        None if known.is_empty() => "this route takes none".into(),
        None => format!("this route takes {}", known.join(", ")),
    };
    Err(fabrun_control::refusal::Kind::Malformed
        .because(format!("there is no query parameter `{name}`"), fix))
}

impl Routes {
    /// `role` is the least that may call it.
    pub fn add<H, T: 'static, Arguments>(
        &mut self,
        method: Method,
        path: String,
        role: Role,
        about: About,
        handler: H,
    ) where
        H: Handler<T, Arc<Server>> + DescribedHandler<Arguments>,
    {
        let guard = middleware::from_fn(move |caller: Caller, request: Request, next: Next| async move {
            caller.check_role(role)?;
            check_query(request.uri().query().unwrap_or_default(), H::describe)?;
            Ok::<_, ApiError>(next.run(request).await)
        });
        let filter = MethodFilter::try_from(method.clone()).expect("only standard methods are routed");
        self.router = std::mem::take(&mut self.router).route(&path, on(filter, handler).route_layer(guard));
        self.entries.push(Entry { method, path, role, about, describe: H::describe });
    }

    pub fn into_router(self) -> Router<Arc<Server>> {
        self.router
    }

    pub fn into_document(self) -> Value {
        let settings =
            SchemaSettings::draft2020_12().with(|own| own.definitions_path = "/components/schemas".into());
        let (mut schemas, mut paths) = (settings.into_generator(), json!({}));
        let error = json!({"application/json": {"schema": schemas.subschema_for::<ErrorBody>()}});
        for Entry { method, path, role, about: (id, summary), describe } in self.entries {
            let json = json!({
                "operationId": id,
                "summary": summary,
                "x-fabrun-role": role,
                "parameters": [],
                "responses": {"4XX": {"$ref": "#/components/responses/Refused"}, "5XX": {"$ref": "#/components/responses/Failed"}},
            });
            let mut operation = Operation { json, schemas: Some(&mut schemas) };
            for name in path.split('/').filter_map(|part| part.strip_prefix('{')?.strip_suffix('}')) {
                let schema = match name {
                    "rank" => json!({"type": "integer", "minimum": 0}),
                    "id" => json!({"type": "string", "format": "uuid"}),
                    _ => json!({"type": "string"}),
                };
                operation
                    .add_parameter(json!({"name": name, "in": "path", "required": true, "schema": schema}));
            }
            describe(&mut operation);
            paths[&path][method.as_str().to_lowercase()] = operation.json;
        }
        json!({
            "openapi": "3.1.0",
            "info": {
                "title": "fabrun",
                "version": env!("CARGO_PKG_VERSION"),
                "description": "Fields, routes and the values of enumerations may be added; none is renamed or removed.",
            },
            "security": [{"token": []}],
            "paths": paths,
            "components": {
                "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}},
                "responses": {
                    "Refused": {"description": "The caller can correct it, and nothing was changed", "content": error},
                    "Failed": {"description": "503 from a standby, or while the database or the disk cannot be used", "content": error},
                },
                "schemas": schemas.take_definitions(true),
            },
        })
    }
}
