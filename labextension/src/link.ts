import { NotebookPanel } from '@jupyterlab/notebook';
import { Kernel, KernelMessage } from '@jupyterlab/services';
import { Signal } from '@lumino/signaling';

import { Channel } from './channel';
import { isTask, versionProblem } from './format';
import { Replayer } from './replay';
import { Device, isFinished, Message, Request, Run, StateMessage, TARGET, VERSION, Waiting } from './schema';
import { keepOutOfSaves, markUnfinished } from './statuslines';
import { disconnectDashboards, restoreWidgets } from './widgets';

const RENEW_MS = 10_000; // a third of the kernel's lease
const STOPPED = 'the kernel stopped or restarted';

/** What one notebook knows of its kernel's tasks, across restarts and changes of kernel. */
export class Link {
  readonly changed = new Signal<this, void>(this);
  readonly refused = new Signal<this, string>(this);
  readonly runs = new Map<number, Run>();
  devices: Device[] = [];
  waiting: Waiting[] = [];
  omitted = 0;
  /** The kernel's time at its latest message, which comes every second while anyone watches. */
  now = 0;
  connected = false;
  problem: string | null = null;

  private kernel: Kernel.IKernelConnection | null = null;
  private channel: Channel | null = null;
  private marker: string | null = null;
  private inSidebar = false;
  private watching = false;
  private readonly replayer: Replayer;
  private readonly timer = window.setInterval(() => this.renew(), RENEW_MS);
  private readonly listeners = new AbortController();

  constructor(readonly panel: NotebookPanel) {
    this.replayer = new Replayer(panel, cell => this.send({ type: 'hello', cell }));
    keepOutOfSaves(panel);
    const { signal } = this.listeners;
    document.addEventListener('visibilitychange', () => this.watchIfLooking(), { signal });
    window.addEventListener('pagehide', () => this.reset(true), { signal });
    window.addEventListener('pageshow', () => void this.discover(), { signal });
    panel.sessionContext.kernelChanged.connect(this.attach, this);
    panel.disposed.connect(this.dispose, this);
    this.attach();
  }

  get unfinished(): Run[] {
    return [...this.runs.values()].filter(run => !isFinished(run));
  }

  send(request: Request): void {
    if (this.marker && !this.problem) {
      void this.channel?.send(request);
    }
  }

  showInSidebar(shown: boolean): void {
    this.inSidebar = shown;
    this.watchIfLooking();
  }

  private dispose(): void {
    window.clearInterval(this.timer);
    this.listeners.abort();
    this.reset(true);
    Signal.clearData(this);
  }

  private attach(): void {
    this.reset(true);
    if (this.kernel) {
      this.showLoss(STOPPED);
      Signal.disconnectBetween(this.kernel, this);
    }
    const kernel = (this.kernel = this.panel.sessionContext.session?.kernel ?? null);
    // Only so that JupyterLab leaves the marker open. A comm has one listener, and `iopubMessage` many.
    kernel?.registerCommTarget(TARGET, () => undefined);
    kernel?.iopubMessage.connect(this.onMessage, this);
    kernel?.statusChanged.connect(this.onStatus, this);
    kernel?.connectionStatusChanged.connect(this.onConnection, this);
    void this.discover();
  }

  private onStatus(_: unknown, status: Kernel.Status): void {
    if (status === 'restarting' || status === 'autorestarting' || status === 'dead') {
      this.reset(false);
      this.showLoss(STOPPED);
    }
  }

  private showLoss(event: string): void {
    if (!this.panel.isDisposed) {
      markUnfinished(this.panel, event);
      disconnectDashboards(this.panel);
    }
  }

  private onConnection(_: unknown, status: Kernel.ConnectionStatus): void {
    if (status === 'connected') {
      // Messages may have been missed, even that of a restart, which would have taken the subshell.
      this.channel?.close(true);
      this.channel = null;
      void this.discover();
    }
  }

  private async discover(): Promise<void> {
    await this.panel.context.ready;
    if (this.kernel?.connectionStatus !== 'connected' || this.channel || this.panel.isDisposed) {
      return;
    }
    const channel = (this.channel = new Channel(this.kernel));
    const cells = [...(this.panel.model?.cells ?? [])];
    const before = this.marker;
    // Other notebooks' kernels are spared the subshell.
    const marker = await channel.findMarker(cells.some(cell => isTask(cell.sharedModel.getSource())));
    if (this.channel === channel && this.marker === before) {
      if (before && marker !== before) {
        this.showLoss('this page lost touch with the kernel');
      }
      this.follow(marker ?? null);
    }
  }

  private reset(kernelLives: boolean): void {
    this.channel?.close(kernelLives);
    this.channel = null;
    this.follow(null);
  }

  private follow(marker: string | null): void {
    if (marker !== this.marker) {
      this.marker = marker;
      this.runs.clear();
      this.replayer.clear();
      this.devices = [];
      this.waiting = [];
      this.omitted = 0;
      this.connected = false;
      this.problem = null;
      this.changed.emit();
    }
    this.watching = marker !== null;
    if (marker && this.kernel) {
      this.channel ??= new Channel(this.kernel);
      this.send({ type: 'hello' });
    }
  }

  private onMessage(_: unknown, message: KernelMessage.IIOPubMessage): void {
    if (KernelMessage.isCommOpenMsg(message) && message.content.target_name === TARGET) {
      this.follow(message.content.comm_id);
    } else if (KernelMessage.isCommCloseMsg(message) && message.content.comm_id === this.marker) {
      this.follow(null);
    } else if (KernelMessage.isCommMsgMsg(message) && message.content.comm_id === this.marker) {
      this.receive(message.content.data as unknown as Message);
    } else if ((message.header.msg_type as string) === 'shutdown_reply' && this.marker) {
      this.reset(false); // the only news of a restart that another page or program asked for
      this.showLoss(STOPPED);
    } else {
      this.replayer.hear(message);
    }
  }

  private receive(message: Message): void {
    if (message.version !== VERSION) {
      this.refuse(versionProblem(message.version));
    } else if (message.type === 'state') {
      this.update(message);
    } else if (message.page === this.channel?.page) {
      if (message.type === 'replay') {
        this.replayer.restore(message);
      } else if (message.type === 'widgets') {
        restoreWidgets(this.panel, message);
      } else {
        this.refuse(message.message);
      }
    }
  }

  private refuse(problem: string): void {
    if (!this.problem) {
      this.problem = problem;
      this.refused.emit(problem);
      this.changed.emit();
    }
  }

  private update(state: StateMessage): void {
    if (state.full) {
      this.runs.clear();
      this.connected = true;
    }
    if (!this.connected) {
      return; // changes meant for another page
    }
    state.gone.forEach(number => this.runs.delete(number));
    state.runs.forEach(run => this.runs.set(run.number, run));
    this.devices = state.devices;
    this.waiting = state.waiting ?? [];
    this.omitted = state.omitted;
    this.replayer.noteUnfinished(this.unfinished);
    this.now = state.at;
    this.watchIfLooking();
    this.changed.emit();
  }

  private watchIfLooking(): void {
    const looking = !document.hidden && (this.inSidebar || this.unfinished.length > 0);
    if (this.connected && looking !== this.watching) {
      this.watching = looking;
      this.send({ type: looking ? 'watch' : 'leave' });
    }
  }

  private renew(): void {
    if (this.watching && this.kernel?.connectionStatus === 'connected') {
      this.send({ type: 'watch' });
    }
  }
}
