/** The codec of a router. It is separate from `Codec.json`, so that the bundle of a plain server omits the scanner. */
import * as Codec from "../protocol/Codec.ts"
import { type SplitFrame, splitFrame } from "../protocol/SplitFrame.ts"
import { decodeUtf8, type FrameDecoder } from "./MessageBuffer.ts"

/** Like `decodeUtf8`, but leaves the large values of a JSON message encoded. */
export const decodeSplit: FrameDecoder<string | SplitFrame> = (bytes) => splitFrame(bytes) ?? decodeUtf8(bytes)

/** `Codec.json`, except that a large value is decoded only if it is read, and is otherwise sent as it was received. */
export const forwardingCodec: Codec.Codec = { ...Codec.json, decodeSplit }
