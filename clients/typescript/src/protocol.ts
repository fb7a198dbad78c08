// Generated from the protocol's schema by `npm run generate`.

/**
 * How an input ended. One that is `dropped` never ran.
 */
export type Outcome = "succeeded" | "failed" | "cancelled" | "dropped";
/**
 * The status of a receipt. An `admitted` input found its session free.
 */
export type Admission = "admitted" | "queued" | "coalesced" | "rejected";
/**
 * The kind of an error, as the wire and a rejected receipt name it.
 */
export type Code =
  | "INVALID_ARGUMENT"
  | "NOT_FOUND"
  | "CONFLICT"
  | "RATE_LIMITED"
  | "UNAUTHENTICATED"
  | "PERMISSION_DENIED"
  | "UNSUPPORTED_CAPABILITY"
  | "DEPENDENCY_UNAVAILABLE"
  | "INTERNAL_ERROR";
export type State = "IDLE" | "RUNNING" | "WAITING_APPROVAL" | "PAUSED" | "DRAINING" | "FAILED" | "COMPLETED";

export interface Protocol {
  methods: {
    /**
     * Comes first. The answer has the version and capabilities that both sides support.
     */
    initialize: {
      params: {
        protocolVersion: string;
        capabilities?: {
          [k: string]: unknown;
        } | null;
        tenant?: string | null;
        clientInfo?: {
          [k: string]: unknown;
        } | null;
      };
      result: Welcome;
    };
    /**
     * Ends a subscription, or stops waiting for the call with this id. It cancels no turn.
     */
    cancel: {
      params: {
        id: string | number;
      };
      result: null;
    };
    /**
     * Drops a waiting input. It is `CONFLICT` if the agent has it already.
     */
    "session.withdraw": {
      params: {
        sessionId: string;
        inputId: string;
      };
      result: null;
    };
    /**
     * Waits for the input's outcome.
     */
    "session.result": {
      params: {
        sessionId: string;
        inputId: string;
      };
      result: Result;
    };
    /**
     * Cancels the current turn, and says whether there was one.
     */
    "session.interrupt": {
      params: {
        sessionId: string;
        turn?: number | null;
      };
      result: boolean;
    };
    /**
     * Holds the turn at its next recorded call, and starts no other.
     */
    "session.pause": {
      params: {
        sessionId: string;
      };
      result: null;
    };
    /**
     * Ends a pause.
     */
    "session.resumeRun": {
      params: {
        sessionId: string;
      };
      result: null;
    };
    /**
     * Runs the failed turn again. What it had finished is not done a second time.
     */
    "session.retry": {
      params: {
        sessionId: string;
        turn?: number | null;
      };
      result: Receipt;
    };
    /**
     * Ends a held turn as failed, and runs none of its code. It can still be retried.
     */
    "session.fail": {
      params: {
        sessionId: string;
        reason?: string | null;
        turn?: number | null;
      };
      result: null;
    };
    /**
     * Adds to the session's budget.
     */
    "session.topUp": {
      params: {
        sessionId: string;
        amounts: {
          [k: string]: number;
        };
      };
      result: null;
    };
    /**
     * Sets the title, or replaces the metadata, which only staff may do.
     */
    "session.update": {
      params: {
        sessionId: string;
        title?: string | null;
        metadata?: unknown;
      };
      result: null;
    };
    /**
     * Drops waiting inputs, and completes the session once its turn has ended.
     */
    "session.close": {
      params: {
        sessionId: string;
      };
      result: null;
    };
    /**
     * Hides a completed session from listings.
     */
    "session.archive": {
      params: {
        sessionId: string;
      };
      result: null;
    };
    /**
     * Erases the session and its sub-agents for good. Its forks stay.
     */
    "session.delete": {
      params: {
        sessionId: string;
      };
      result: Deletion;
    };
    /**
     * Answers an approval. `arguments` changes a request that is `editable`.
     */
    "approval.respond": {
      params: {
        sessionId: string;
        id: string;
        decision: "approve" | "deny";
        reason?: string | null;
        arguments?: unknown;
      };
      result: Answered;
    };
    /**
     * Answers a question. A value that does not fit is refused, and the question stays open.
     */
    "question.answer": {
      params: {
        sessionId: string;
        id: string;
        value: unknown;
      };
      result: Answered;
    };
    /**
     * Settles an uncertain effect: it took place, it may run again, or it is to fail.
     */
    "effect.resolve": {
      params: {
        sessionId: string;
        id: string;
        verdict: "done" | "retry" | "fail";
        result?: unknown;
        reason?: string | null;
      };
      result: Answered;
    };
    /**
     * How an approval, a question or a confirmation was closed. It is None while it is open.
     */
    "session.answerTo": {
      params: {
        sessionId: string;
        id: string;
      };
      result: Answered | null;
    };
    /**
     * The session as of its last event, archived or not.
     */
    "session.snapshot": {
      params: {
        sessionId: string;
      };
      result: Snapshot;
    };
    /**
     * The `last` finished turns before turn `before`, oldest first, and at most 1,000.
     */
    "session.history": {
      params: {
        sessionId: string;
        last?: number | null;
        before?: number | null;
        calls?: boolean;
        fileIds?: boolean;
      };
      result: PastTurn[];
    };
    /**
     * The ids of the session's forks, its sub-agents' forks, and the forks of those.
     */
    "session.forks": {
      params: {
        sessionId: string;
      };
      result: string[];
    };
    /**
     * Where the agent's code is just now, as the lines of a traceback.
     */
    "session.stack": {
      params: {
        sessionId: string;
      };
      result: string[];
    };
    /**
     * Makes a session now, rather than with its first input. Doing so twice is fine.
     */
    "session.create": {
      params: {
        sessionId?: string | null;
        agent?: string | null;
        metadata?: unknown;
        budget?: {
          [k: string]: number;
        } | null;
      };
      result: _Created;
    };
    /**
     * Answers once the input is committed or rejected. The last three are for a new session.
     */
    "session.sendMessage": {
      params: {
        sessionId: string;
        content: unknown;
        inputId?: string | null;
        policy?: string | null;
        coalesceKey?: string | null;
        delay?: number | null;
        budget?: {
          [k: string]: number;
        } | null;
        priority?: number;
        asAnswer?: boolean;
        client?: unknown;
        agent?: string | null;
        metadata?: unknown;
        sessionBudget?: {
          [k: string]: number;
        } | null;
      };
      result: Receipt;
    };
    /**
     * Sends an input that the running turn may read. If it does not, the input runs next.
     */
    "session.steer": {
      params: {
        sessionId: string;
        text: unknown;
        inputId?: string | null;
      };
      result: Receipt;
    };
    /**
     * Answers once the signal is committed. The last three are for a new session.
     */
    "session.signal": {
      params: {
        sessionId: string;
        name: string;
        value?: unknown;
        id?: string | null;
        agent?: string | null;
        metadata?: unknown;
        budget?: {
          [k: string]: number;
        } | null;
      };
      result: null;
    };
    /**
     * Erases all of a tenant's sessions for good, and revokes its stored tokens.
     */
    "tenant.delete": {
      params: {
        tenant: string;
      };
      result: Deletion;
    };
    /**
     * Makes a session with this one's state and history as of a turn, the last by default.
     */
    "session.fork": {
      params: {
        sessionId: string;
        newId: string;
        afterTurn?: number | null;
      };
      result: null;
    };
    /**
     * Takes later turns out of the history. If they ran effects, it needs `effects` to be keep.
     */
    "session.rewind": {
      params: {
        sessionId: string;
        afterTurn: number;
        effects?: "refuse" | "keep";
      };
      result: null;
    };
    /**
     * Stores a file, given in base64, for a day. The answer is a part that stands for it.
     */
    "file.upload": {
      params: {
        sessionId: string;
        data: string;
        mediaType: string;
        name?: string | null;
      };
      result: {
        [k: string]: unknown;
      };
    };
    /**
     * The file with an id that an upload or the history has given, as a part with its `data`.
     */
    "file.download": {
      params: {
        sessionId: string;
        id: string;
      };
      result: {
        [k: string]: unknown;
      };
    };
    /**
     * Adds a schedule, or replaces the one of that name. `agent` is for a new session.
     */
    "schedule.set": {
      params: {
        sessionId: string;
        name: string;
        content: unknown;
        cron?: string | null;
        every?: number | null;
        tz?: string;
        policy?: string | null;
        missed?: "latest" | "all" | "skip";
        agent?: string | null;
      };
      result: Schedule;
    };
    /**
     * A page of schedules in order of name, or only the one of this `name`.
     */
    "schedule.list": {
      params: {
        afterName?: string;
        afterSession?: string;
        limit?: number;
        name?: string | null;
      };
      result: Schedule[];
    };
    /**
     * Removes a schedule, and says whether there was one.
     */
    "schedule.remove": {
      params: {
        name: string;
        ifSchedule?: {
          [k: string]: unknown;
        } | null;
      };
      result: boolean;
    };
    /**
     * A page of open approvals, questions and uncertain effects, oldest first.
     */
    "pending.list": {
      params: {
        afterSession?: string;
        afterId?: string;
        limit?: number;
        afterRequestedAt?: number | null;
        kind?: "approval" | "question" | "confirmation" | null;
      };
      result: Pending[];
    };
    /**
     * A page of the `broker.decided` events of all sessions that match, newest first.
     */
    "audit.list": {
      params: {
        session?: string | null;
        decision?: string | null;
        text?: string | null;
        since?: number | null;
        until?: number | null;
        afterTime?: number | null;
        afterSession?: string;
        afterSeq?: number;
        limit?: number;
      };
      result: Envelope[];
    };
    /**
     * A page of the changes to extensions, their grants and their rules, oldest first.
     */
    "audit.changes": {
      params: {
        offset?: number;
      };
      result: {
        [k: string]: unknown;
      }[];
    };
    /**
     * A snapshot to go on from, with `session.resume` at its `lastSeq`.
     */
    "session.attach": {
      params: {
        sessionId: string;
      };
      result: Snapshot;
    };
    /**
     * Subscribes to every event after `fromSeq` and, with `live`, to deltas and phases.
     */
    "session.resume": {
      params: {
        sessionId: string;
        fromSeq?: number;
        live?: boolean;
      };
      result: _Subscribed;
    };
    /**
     * Sends the text of the input's turn as deltas, from its start, and answers at its end.
     */
    "session.stream": {
      params: {
        sessionId: string;
        inputId: string;
      };
      result: null;
    };
    /**
     * A page of the events after `fromSeq`. It is empty at the tail.
     */
    "session.events": {
      params: {
        sessionId: string;
        fromSeq?: number;
      };
      result: Envelope[];
    };
    /**
     * A page of the sessions that match, in `order` of `id` or most `recent` first.
     */
    "session.list": {
      params: {
        state?: string | null;
        archived?: boolean;
        prefix?: string;
        agent?: string | null;
        metadata?: {
          [k: string]: unknown;
        } | null;
        text?: string | null;
        since?: number | null;
        until?: number | null;
        outcome?: string | null;
        topLevel?: boolean;
        order?: string;
        after?: string;
        afterUpdatedAt?: number | null;
        limit?: number;
      };
      result: SessionInfo[];
    };
    /**
     * How many sessions match.
     */
    "session.count": {
      params: {
        state?: string | null;
        archived?: boolean;
        prefix?: string;
        agent?: string | null;
        metadata?: {
          [k: string]: unknown;
        } | null;
        text?: string | null;
        since?: number | null;
        until?: number | null;
        outcome?: string | null;
        topLevel?: boolean;
      };
      result: number;
    };
    /**
     * How many unfinished turns each version of the app began.
     */
    "appVersion.list": {
      params: {
        [k: string]: never;
      };
      result: {
        [k: string]: number;
      };
    };
    /**
     * How many of the tenant's sessions are running, paused and failed, and how much waits.
     */
    "tenant.totals": {
      params: {
        [k: string]: never;
      };
      result: TenantInfo;
    };
    /**
     * A page of tenants' totals, in order of name. With `waiting`, only where something waits.
     */
    "tenant.list": {
      params: {
        after?: string;
        limit?: number;
        waiting?: boolean;
      };
      result: TenantInfo[];
    };
    /**
     * The live tree, with at most `limit` children to a branch. A tenant sees only its branch.
     */
    "supervision.tree": {
      params: {
        limit?: number | null;
        path?: string | null;
      };
      result: Node;
    };
    /**
     * Ends an actor, which its supervisor restarts. A tenant may kill only in its branch.
     */
    "supervision.kill": {
      params: {
        path: string;
        incarnation?: string | null;
      };
      result: null;
    };
    /**
     * Each shared limit's use over all hosts, and the calls that have waited longest.
     */
    "limits.list": {
      params: {
        [k: string]: never;
      };
      result: LimitUse[];
    };
    /**
     * Switches to new workers on the code as it is on disk. The answer is its version.
     */
    "workers.reload": {
      params: {
        [k: string]: never;
      };
      result: string;
    };
    /**
     * The host's plan, capabilities, store, last recovery and queue levels.
     */
    "diagnostics.get": {
      params: {
        [k: string]: never;
      };
      result: {
        [k: string]: unknown;
      };
    };
    /**
     * The diagnostics bundle, which holds no secrets and no users' text.
     */
    "diagnostics.export": {
      params: {
        [k: string]: never;
      };
      result: {
        [k: string]: unknown;
      };
    };
    /**
     * Runs the smoke probes, if `probe_smoke` is on.
     */
    "diagnostics.smoke": {
      params: {
        [k: string]: never;
      };
      result: {
        [k: string]: unknown;
      };
    };
  };
  notifications: {
    /**
     * A committed event. Each comes once, in order of `seq`.
     */
    event: {
      subscription: string | number;
      sessionId: string;
      seq: number;
      type: string;
      payload: {
        [k: string]: unknown;
      };
      time: number;
      actor: string;
      traceId: string | null;
      request: string | null;
      version: number;
      sensitivity: string;
    };
    /**
     * Text from a turn, to add after taking back `discard` code points.
     */
    delta: {
      subscription: string | number;
      sessionId: string;
      text: string;
      discard: number;
      inputIds: string[];
    };
    /**
     * What a turn says it is doing.
     */
    "agent.phase": {
      subscription: string | number;
      sessionId: string;
      name: string;
      progress: number | null;
      inputIds: string[];
      /**
       * @default ""
       */
      reasoning?: string;
    };
    /**
     * Follows the event of the same name.
     */
    "approval.requested": {
      subscription: string | number;
      sessionId: string;
      seq: number;
      id: string;
      name: string;
      preview: unknown;
      editable: boolean;
      expiresAt: number | null;
      /**
       * @default ["approve","deny"]
       */
      choices?: ("approve" | "deny")[];
    };
    /**
     * The subscription has ended, for this reason.
     */
    error: {
      subscription: string | number;
      code: number;
      message: string;
      data: {
        [k: string]: unknown;
      };
    };
  };
}
export interface Welcome {
  protocolVersion: string;
  capabilities: {
    [k: string]: boolean;
  };
  methods: string[];
  frameMaxBytes: number;
  tenant: string;
  role: string;
  name: string;
  sessionId: string | null;
  allTenants: boolean;
  /**
   * @default true
   */
  staff: boolean;
  /**
   * @default true
   */
  running: boolean;
}
/**
 * How an input ended. `error` says why, for every outcome but `succeeded`.
 */
export interface Result {
  outcome: Outcome;
  /**
   * @default null
   */
  output: unknown;
  /**
   * @default null
   */
  error: string | null;
  spent: {
    [k: string]: number;
  };
}
/**
 * The answer to an input. Unless it is `rejected`, the input is committed.
 */
export interface Receipt {
  status: Admission;
  inputId: string;
  /**
   * @default false
   */
  duplicate: boolean;
  /**
   * @default null
   */
  position: number | null;
  /**
   * @default null
   */
  mergedInto: string | null;
  /**
   * @default null
   */
  code: Code | null;
  /**
   * @default null
   */
  reason: string | null;
  /**
   * @default null
   */
  suggestion: string | null;
  /**
   * @default null
   */
  retryAfterMs: number | null;
}
/**
 * How many sessions were deleted. While erasure is `pending`, files still hold their traces.
 */
export interface Deletion {
  sessions: number;
  /**
   * @default false
   */
  pending: boolean;
}
/**
 * How an approval, a question or a confirmation was closed, and by whom.
 *
 * `value` is the changed request, the answer or the effect's result, if one was given.
 */
export interface Answered {
  verdict: "approved" | "denied" | "answered" | "done" | "retry" | "fail" | "expired" | "withdrawn";
  by: string;
  at: number;
  /**
   * @default null
   */
  reason: string | null;
  /**
   * @default null
   */
  value: unknown;
  /**
   * @default null
   */
  runsAgain: "yes" | "if_retried" | "no" | null;
  /**
   * @default false
   */
  counted: boolean;
}
/**
 * A session as of `last_seq`. `queue` and `running` hold input ids, in order.
 */
export interface Snapshot {
  sessionId: string;
  state: State;
  lastSeq: number;
  epoch: number;
  queue: string[];
  pending: Pending[];
  running: string[];
  agent: string;
  metadata: unknown;
  turns: number;
  waitingFor: string;
  budget: {
    [k: string]: number;
  };
  /**
   * @default false
   */
  archived: boolean;
  children: string[];
  /**
   * @default null
   */
  parent: string | null;
  /**
   * @default null
   */
  resumeAt: number | null;
  awaitedSignals: string[];
  unreadSignals: {
    [k: string]: number;
  };
  /**
   * @default null
   */
  textQuestion: string | null;
  /**
   * @default null
   */
  appVersion: string | null;
  /**
   * @default null
   */
  held: string | null;
  /**
   * @default null
   */
  title: string | null;
  spent: {
    [k: string]: number;
  };
  /**
   * @default null
   */
  createdAt: number | null;
  /**
   * @default false
   */
  quarantined: boolean;
  /**
   * @default null
   */
  updatedAt: number | null;
}
/**
 * What waits for a person: an `approval`, a `question`, or an effect's `confirmation`.
 *
 * The `preview` of a question is what it asks.
 */
export interface Pending {
  id: string;
  sessionId: string;
  kind: string;
  name: string;
  preview: unknown;
  requestedAt: number;
  /**
   * @default null
   */
  reason: string | null;
  /**
   * @default null
   */
  actionId: string | null;
  /**
   * @default null
   */
  expiresAt: number | null;
  /**
   * @default false
   */
  editable: boolean;
  /**
   * @default "staff"
   */
  to: "staff" | "user";
  /**
   * @default null
   */
  consent: unknown;
  /**
   * @default null
   */
  schema: unknown;
  /**
   * @default null
   */
  runsAgain: "yes" | "if_retried" | "no" | null;
}
/**
 * A finished turn, as `history` gives it. `inputs` ends with any steering it read.
 *
 * One that was `retried` has handed its inputs and its calls on to the next turn.
 */
export interface PastTurn {
  number: number;
  inputs: unknown[];
  outcome: Outcome;
  /**
   * @default null
   */
  output: unknown;
  /**
   * @default null
   */
  error: string | null;
  /**
   * @default false
   */
  retried: boolean;
  calls: PastCall[];
  /**
   * @default ""
   */
  said: string;
  inputIds: string[];
  keptEffects: PastCall[];
}
/**
 * A recorded call of a finished turn: `done`, `failed`, `unknown` or `not_started`.
 */
export interface PastCall {
  kind: string;
  name: string;
  key: unknown;
  status: string;
  /**
   * @default null
   */
  value: unknown;
  /**
   * @default null
   */
  error: string | null;
  /**
   * @default null
   */
  arguments: unknown;
}
export interface _Created {
  sessionId: string;
}
/**
 * A schedule's line in a listing. Times are in seconds since 1970.
 */
export interface Schedule {
  name: string;
  sessionId: string;
  content: unknown;
  cron: string | null;
  every: number | null;
  tz: string;
  policy: string | null;
  missed: "latest" | "all" | "skip";
  nextAt: number;
  /**
   * @default null
   */
  lastAt: number | null;
  /**
   * @default null
   */
  lastInputId: string | null;
  /**
   * @default null
   */
  lastOutcome: string | null;
}
/**
 * An event. The keys of its payload are as the log has them.
 */
export interface Envelope {
  sessionId: string;
  seq: number;
  type: string;
  payload: {
    [k: string]: unknown;
  };
  time: number;
  actor: string;
  traceId: string | null;
  request: string | null;
  version: number;
  sensitivity: string;
}
export interface _Subscribed {
  subscription: string | number | null;
}
/**
 * A session's line in a listing.
 */
export interface SessionInfo {
  id: string;
  state: State;
  agent: string;
  metadata: unknown;
  turns: number;
  queued: number;
  pending: number;
  createdAt: number;
  updatedAt: number;
  /**
   * @default null
   */
  appVersion: string | null;
  /**
   * @default null
   */
  title: string | null;
  /**
   * @default false
   */
  held: boolean;
  /**
   * @default false
   */
  quarantined: boolean;
}
/**
 * How many of a tenant's sessions are running, paused and failed, and how much waits.
 */
export interface TenantInfo {
  name: string;
  running: number;
  paused: number;
  failed: number;
  queued: number;
  pending: number;
}
/**
 * An actor as the tree shows it. It is `running`, `restarting`, `stopping` or `stopped`.
 */
export interface Node {
  path: string;
  status: string;
  /**
   * @default 0
   */
  restarts: number;
  /**
   * @default 0
   */
  mailbox: number;
  /**
   * @default null
   */
  lastError: string | null;
  children: Node[];
  /**
   * @default null
   */
  strategy: string | null;
  /**
   * @default 0
   */
  uptime: number;
  detail: {
    [k: string]: unknown;
  };
  /**
   * @default 0
   */
  hidden: number;
  /**
   * @default null
   */
  incarnation: string | null;
}
/**
 * A shared limit, and how much of it is in use over all hosts.
 */
export interface LimitUse {
  name: string;
  concurrency: number | null;
  perMinute: number | null;
  inUse: number;
  waiting: number;
  lastMinute: number | null;
  heldFor: number;
  waiters: LimitWaiter[];
}
/**
 * A call that has waited so many `seconds` for a shared limit.
 */
export interface LimitWaiter {
  tenant: string;
  sessionId: string;
  priority: number;
  seconds: number;
}

export const VERSION = "1.1";

/** The methods that could act twice if they were sent again. */
export const NEVER_RESENT: ReadonlySet<string> = new Set(["session.delete","tenant.delete"]);
