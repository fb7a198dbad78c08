/** The errors that the client throws. They have the names and the codes of the Python package's. */

import type { Code } from "./protocol.js";

/** The base of Tenure's errors: `message` names the cause, and `suggestion` the way out. */
export class TenureError extends Error {
  override readonly name: string = "TenureError";
  readonly code: Code = "INTERNAL_ERROR";
  /** Whether the same call may succeed later. */
  readonly retryable: boolean = false;

  constructor(
    message: string,
    readonly suggestion = "",
  ) {
    super(message);
  }

  override toString(): string {
    return `${this.name}: ${this.message} ${this.suggestion}`.trimEnd();
  }
}

export class InvalidArgument extends TenureError {
  override readonly name = "InvalidArgument";
  override readonly code = "INVALID_ARGUMENT";
}

export class NotFound extends TenureError {
  override readonly name = "NotFound";
  override readonly code = "NOT_FOUND";
}

export class Conflict extends TenureError {
  override readonly name = "Conflict";
  override readonly code = "CONFLICT";
}

export class RateLimited extends TenureError {
  override readonly name = "RateLimited";
  override readonly code = "RATE_LIMITED";
  override readonly retryable = true;
}

export class Unauthenticated extends TenureError {
  override readonly name = "Unauthenticated";
  override readonly code = "UNAUTHENTICATED";
}

export class PermissionDenied extends TenureError {
  override readonly name = "PermissionDenied";
  override readonly code = "PERMISSION_DENIED";
}

export class UnsupportedCapability extends TenureError {
  override readonly name = "UnsupportedCapability";
  override readonly code = "UNSUPPORTED_CAPABILITY";
}

export class DependencyUnavailable extends TenureError {
  override readonly name: string = "DependencyUnavailable";
  override readonly code = "DEPENDENCY_UNAVAILABLE";
  override readonly retryable = true;
}

export class InternalError extends TenureError {
  override readonly name = "InternalError";
}

/** The call got no answer, and may yet take effect. */
export class InDoubt extends DependencyUnavailable {
  override readonly name = "InDoubt";
}

export function inDoubt(cause: string): InDoubt {
  return new InDoubt(
    `${cause} It is not known whether this call took effect.`,
    "Send an input again with the same inputId; look at the session for anything else.",
  );
}

/** JSON-RPC's error object, as the host fills it in. */
export interface ErrorObject {
  message: string;
  data?: { code?: Code; suggestion?: string; inDoubt?: boolean };
}

const BY_CODE: Record<Code, typeof TenureError> = {
  INVALID_ARGUMENT: InvalidArgument,
  NOT_FOUND: NotFound,
  CONFLICT: Conflict,
  RATE_LIMITED: RateLimited,
  UNAUTHENTICATED: Unauthenticated,
  PERMISSION_DENIED: PermissionDenied,
  UNSUPPORTED_CAPABILITY: UnsupportedCapability,
  DEPENDENCY_UNAVAILABLE: DependencyUnavailable,
  INTERNAL_ERROR: InternalError,
};

export function rebuild({ message, data }: ErrorObject): TenureError {
  const Kind = data?.inDoubt ? InDoubt : (BY_CODE[data?.code ?? "INTERNAL_ERROR"] ?? InternalError);
  return new Kind(message, data?.suggestion);
}
