//! The Flight SQL calls, each handed to the part that does its work.

use std::sync::Arc;

use arrow_flight::flight_service_server::FlightService;
use arrow_flight::sql::server::{FlightSqlService, PeekableFlightDataStream};
use arrow_flight::sql::{self, Any, Command};
use arrow_flight::{
    Action, ActionType, CancelFlightInfoRequest, CancelFlightInfoResult, CancelStatus, FlightData, FlightDescriptor,
    FlightInfo, HandshakeRequest, HandshakeResponse, Ticket,
};
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt, stream};
use prost::Message;
use tonic::{Request, Response, Status, Streaming};

use super::auth::Token;
use super::clients::{Client, Clients};
use super::incoming::Incoming;
use super::outgoing::{Messages, batch_message, schema_message};
use super::statements::{Call, flight_info};
use super::status::internal;

const CANCEL: &str = "CancelFlightInfo";

type Reply<T> = Result<Response<T>, Status>;
type Described = Request<FlightDescriptor>;
type Upload = Request<PeekableFlightDataStream>;

pub(super) struct Service {
    pub clients: Arc<Clients>,
    pub token: Token,
}

fn malformed(why: impl std::fmt::Display) -> Status {
    Status::invalid_argument(format!("the request is malformed: {why}"))
}

fn command_of(bytes: &[u8]) -> Result<Command, Status> {
    Any::decode(bytes).map_err(malformed)?.try_into().map_err(malformed)
}

impl Service {
    fn call<T>(&self, request: &Request<T>) -> Result<Call, Status> {
        let client = request.extensions().get::<Arc<Client>>().ok_or_else(|| internal("a call has no connection"))?;
        Ok(Call { clients: self.clients.clone(), client: client.clone() })
    }

    fn upload(&self, request: Upload) -> Result<(Call, Incoming), Status> {
        Ok((self.call(&request)?, Incoming::new(request.into_inner(), self.clients.idle_timeout)))
    }

    /// The question is its own ticket.
    async fn metadata_info(&self, request: Described) -> Reply<FlightInfo> {
        let question = request.get_ref().cmd.clone();
        let answer = self.call(&request)?.metadata(command_of(&question)?).await?;
        flight_info(answer.schema_ref(), question).map(Response::new)
    }

    async fn metadata(&self, request: Request<Ticket>) -> Reply<Messages> {
        let answer = self.call(&request)?.metadata(command_of(&request.get_ref().ticket)?).await?;
        Ok(Response::new(stream::iter([Ok(schema_message(answer.schema_ref())), batch_message(&answer)]).boxed()))
    }

    fn cancel(&self, info: FlightInfo) -> Result<CancelStatus, Status> {
        let mut tickets = info.endpoint.iter().flat_map(|endpoint| &endpoint.ticket);
        match command_of(&tickets.next().ok_or_else(|| malformed("it has no ticket"))?.ticket)? {
            Command::TicketStatementQuery(query) if self.clients.cancel(&query.statement_handle) => {
                Ok(CancelStatus::Cancelled)
            }
            _ => Ok(CancelStatus::NotCancellable),
        }
    }
}

#[tonic::async_trait]
impl FlightSqlService for Service {
    type FlightService = Service;

    /// The password has been checked, as on any call.
    async fn do_handshake(
        &self,
        _: Request<Streaming<HandshakeRequest>>,
    ) -> Reply<BoxStream<'static, Result<HandshakeResponse, Status>>> {
        let mut response = Response::new(stream::iter([Ok(HandshakeResponse::default())]).boxed());
        self.token.as_header().and_then(|header| response.metadata_mut().insert("authorization", header));
        Ok(response)
    }

    async fn get_flight_info_statement(
        &self,
        query: sql::CommandStatementQuery,
        request: Described,
    ) -> Reply<FlightInfo> {
        let call = self.call(&request)?;
        let info = call.query(call.unprepared(&query.query)?).await?;
        Ok(Response::new(info))
    }

    async fn get_flight_info_prepared_statement(
        &self,
        query: sql::CommandPreparedStatementQuery,
        request: Described,
    ) -> Reply<FlightInfo> {
        let call = self.call(&request)?;
        let info = call.query(call.client.prepared(&query.prepared_statement_handle, None)?).await?;
        Ok(Response::new(info))
    }

    async fn do_get_statement(&self, ticket: sql::TicketStatementQuery, request: Request<Ticket>) -> Reply<Messages> {
        self.call(&request)?.fetch(&ticket.statement_handle).map(Response::new)
    }

    async fn do_put_statement_update(
        &self,
        update: sql::CommandStatementUpdate,
        request: Upload,
    ) -> Result<i64, Status> {
        let call = self.call(&request)?;
        call.update(call.unprepared(&update.query)?).await
    }

    async fn do_put_statement_ingest(
        &self,
        command: sql::CommandStatementIngest,
        request: Upload,
    ) -> Result<i64, Status> {
        let (call, incoming) = self.upload(request)?;
        call.ingest(command, incoming).await
    }

    async fn do_put_prepared_statement_query(
        &self,
        query: sql::CommandPreparedStatementQuery,
        request: Upload,
    ) -> Result<sql::DoPutPreparedStatementResult, Status> {
        let ((call, incoming), handle) = (self.upload(request)?, query.prepared_statement_handle);
        call.client.prepared(&handle, incoming.parameters().await?)?;
        Ok(sql::DoPutPreparedStatementResult { prepared_statement_handle: Some(handle) })
    }

    async fn do_put_prepared_statement_update(
        &self,
        update: sql::CommandPreparedStatementUpdate,
        request: Upload,
    ) -> Result<i64, Status> {
        let (call, incoming) = self.upload(request)?;
        call.update(call.client.prepared(&update.prepared_statement_handle, incoming.parameters().await?)?).await
    }

    async fn do_exchange_fallback(&self, request: Request<Streaming<FlightData>>) -> Reply<Messages> {
        let (call, mut messages) = (self.call(&request)?, request.into_inner());
        let first = messages.try_next().await?.ok_or_else(|| malformed("it is empty"))?;
        let bound = match command_of(&first.flight_descriptor.clone().unwrap_or_default().cmd)? {
            Command::CommandStatementQuery(query) => call.unprepared(&query.query)?,
            Command::CommandPreparedStatementQuery(query) => {
                call.client.prepared(&query.prepared_statement_handle, None)?
            }
            _ => return Err(malformed("an exchange takes a query or a prepared query")),
        };
        let incoming = Incoming::new(stream::iter([Ok(first)]).chain(messages), self.clients.idle_timeout);
        Ok(Response::new(call.exchange(bound, incoming)))
    }

    async fn do_action_create_prepared_statement(
        &self,
        query: sql::ActionCreatePreparedStatementRequest,
        request: Request<Action>,
    ) -> Result<sql::ActionCreatePreparedStatementResult, Status> {
        self.call(&request)?.prepare(&query.query).await
    }

    async fn do_action_close_prepared_statement(
        &self,
        query: sql::ActionClosePreparedStatementRequest,
        request: Request<Action>,
    ) -> Result<(), Status> {
        self.call(&request).map(|call| call.client.close(&query.prepared_statement_handle))
    }

    async fn do_action_cancel_query(
        &self,
        query: sql::ActionCancelQueryRequest,
        _: Request<Action>,
    ) -> Result<sql::ActionCancelQueryResult, Status> {
        // Its results are numbered as those of the action that has replaced it.
        Ok(sql::ActionCancelQueryResult {
            result: self.cancel(FlightInfo::decode(query.info).map_err(malformed)?)?.into(),
        })
    }

    async fn do_action_fallback(&self, request: Request<Action>) -> Reply<<Self as FlightService>::DoActionStream> {
        let Action { r#type: name, body } = request.into_inner();
        if name != CANCEL {
            return Err(Status::unimplemented(format!("there is no action {name}")));
        }
        let info = CancelFlightInfoRequest::decode(body).map_err(malformed)?.info.unwrap_or_default();
        let result = arrow_flight::Result::new(CancelFlightInfoResult::new(self.cancel(info)?).encode_to_vec());
        Ok(Response::new(stream::iter([Ok(result)]).boxed()))
    }

    async fn list_custom_actions(&self) -> Option<Vec<Result<ActionType, Status>>> {
        Some(vec![Ok(ActionType { r#type: CANCEL.into(), description: "Cancels a query".into() })])
    }

    async fn register_sql_info(&self, _: i32, _: &sql::SqlInfo) {}

    async fn get_flight_info_catalogs(&self, _: sql::CommandGetCatalogs, call: Described) -> Reply<FlightInfo> {
        self.metadata_info(call).await
    }

    async fn do_get_catalogs(&self, _: sql::CommandGetCatalogs, call: Request<Ticket>) -> Reply<Messages> {
        self.metadata(call).await
    }

    async fn get_flight_info_schemas(&self, _: sql::CommandGetDbSchemas, call: Described) -> Reply<FlightInfo> {
        self.metadata_info(call).await
    }

    async fn do_get_schemas(&self, _: sql::CommandGetDbSchemas, call: Request<Ticket>) -> Reply<Messages> {
        self.metadata(call).await
    }

    async fn get_flight_info_tables(&self, _: sql::CommandGetTables, call: Described) -> Reply<FlightInfo> {
        self.metadata_info(call).await
    }

    async fn do_get_tables(&self, _: sql::CommandGetTables, call: Request<Ticket>) -> Reply<Messages> {
        self.metadata(call).await
    }

    async fn get_flight_info_table_types(&self, _: sql::CommandGetTableTypes, call: Described) -> Reply<FlightInfo> {
        self.metadata_info(call).await
    }

    async fn do_get_table_types(&self, _: sql::CommandGetTableTypes, call: Request<Ticket>) -> Reply<Messages> {
        self.metadata(call).await
    }

    async fn get_flight_info_sql_info(&self, _: sql::CommandGetSqlInfo, call: Described) -> Reply<FlightInfo> {
        self.metadata_info(call).await
    }

    async fn do_get_sql_info(&self, _: sql::CommandGetSqlInfo, call: Request<Ticket>) -> Reply<Messages> {
        self.metadata(call).await
    }

    async fn get_flight_info_xdbc_type_info(
        &self,
        _: sql::CommandGetXdbcTypeInfo,
        call: Described,
    ) -> Reply<FlightInfo> {
        self.metadata_info(call).await
    }

    async fn do_get_xdbc_type_info(&self, _: sql::CommandGetXdbcTypeInfo, call: Request<Ticket>) -> Reply<Messages> {
        self.metadata(call).await
    }

    async fn get_flight_info_primary_keys(&self, _: sql::CommandGetPrimaryKeys, call: Described) -> Reply<FlightInfo> {
        self.metadata_info(call).await
    }

    async fn do_get_primary_keys(&self, _: sql::CommandGetPrimaryKeys, call: Request<Ticket>) -> Reply<Messages> {
        self.metadata(call).await
    }

    async fn get_flight_info_imported_keys(
        &self,
        _: sql::CommandGetImportedKeys,
        call: Described,
    ) -> Reply<FlightInfo> {
        self.metadata_info(call).await
    }

    async fn do_get_imported_keys(&self, _: sql::CommandGetImportedKeys, call: Request<Ticket>) -> Reply<Messages> {
        self.metadata(call).await
    }

    async fn get_flight_info_exported_keys(
        &self,
        _: sql::CommandGetExportedKeys,
        call: Described,
    ) -> Reply<FlightInfo> {
        self.metadata_info(call).await
    }

    async fn do_get_exported_keys(&self, _: sql::CommandGetExportedKeys, call: Request<Ticket>) -> Reply<Messages> {
        self.metadata(call).await
    }

    async fn get_flight_info_cross_reference(
        &self,
        _: sql::CommandGetCrossReference,
        call: Described,
    ) -> Reply<FlightInfo> {
        self.metadata_info(call).await
    }

    async fn do_get_cross_reference(&self, _: sql::CommandGetCrossReference, call: Request<Ticket>) -> Reply<Messages> {
        self.metadata(call).await
    }
}
