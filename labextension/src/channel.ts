import { Kernel, KernelMessage } from '@jupyterlab/services';
import { UUID } from '@lumino/coreutils';

import { Request, REQUEST_PREFIX, TARGET, VERSION } from './schema';

type Content = Record<string, unknown>;

/**
 * Carries requests to one life of a kernel, over a subshell where it has them, so that they are heard
 * while a cell runs. The messages are made by hand because the connection's own methods refuse subshells
 * until the main shell has answered once, and after a reload that may be hours away.
 */
export class Channel {
  readonly page = UUID.uuid4();
  private opening: Promise<void> | null = null;
  private subshell: string | null = null;
  private closed = false;

  constructor(private readonly kernel: Kernel.IKernelConnection) {}

  /** The id of the comm that gpucells keeps open while it is loaded. */
  async findMarker(pastRunningCell: boolean): Promise<string | undefined> {
    if (pastRunningCell) {
      await this.open();
    }
    const { comms } = await this.ask('shell', 'comm_info_request', { target_name: TARGET });
    return Object.keys(comms ?? {})[0];
  }

  async send(request: Request): Promise<void> {
    await this.open();
    this.sendNow(request);
  }

  /** Nothing here waits, since the page may be unloading. */
  close(kernelLives: boolean): void {
    if (kernelLives && this.subshell) {
      // This is the goodbye too. It would overtake a `leave`, which the kernel would then take for an error.
      this.post('control', 'delete_subshell_request', { subshell_id: this.subshell })?.dispose();
    } else if (kernelLives && this.opening) {
      this.sendNow({ type: 'leave' });
    }
    this.closed = true;
  }

  private sendNow(request: Request): void {
    const data = { version: VERSION, page: this.page, ...request };
    this.post('shell', 'comm_open', { comm_id: UUID.uuid4(), target_name: TARGET, data })?.dispose();
  }

  private open(): Promise<void> {
    this.opening ??= (async () => {
      const info = await this.ask('control', 'kernel_info_request', {});
      if ((info.supported_features as string[] | undefined)?.includes('kernel subshells')) {
        const reply = await this.ask('control', 'create_subshell_request', {});
        this.subshell = (reply.subshell_id as string | undefined) ?? null;
      }
    })();
    return this.opening;
  }

  /** Never settles if the kernel goes away first. */
  private ask(channel: 'shell' | 'control', type: string, content: Content): Promise<Content> {
    return new Promise(resolve => {
      const future = this.post(channel, type, content);
      if (future) {
        future.onReply = (reply: KernelMessage.IMessage) => {
          resolve(reply.content as Content);
          setTimeout(() => future.dispose()); // the kernel may send no status for it
        };
      }
    });
  }

  private post(channel: 'shell' | 'control', type: string, content: Content) {
    const { kernel } = this;
    if (this.closed || kernel.isDisposed || kernel.status === 'dead') {
      return null;
    }
    const header = {
      date: new Date().toISOString(),
      msg_id: REQUEST_PREFIX + UUID.uuid4(),
      msg_type: type,
      session: kernel.clientId,
      username: kernel.username,
      version: '5.2',
      ...(channel === 'shell' && this.subshell ? { subshell_id: this.subshell } : {})
    };
    const message: unknown = { channel, header, parent_header: {}, metadata: {}, content, buffers: [] };
    const future =
      channel === 'shell'
        ? kernel.sendShellMessage(message as KernelMessage.IShellMessage, true)
        : kernel.sendControlMessage(message as KernelMessage.IControlMessage, true);
    future.done.catch(() => undefined); // disposing of it rejects this
    return future;
  }
}
