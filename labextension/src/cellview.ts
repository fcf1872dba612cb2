import { Widget } from '@lumino/widgets';

import { button, element, setText } from './dom';
import { Link } from './link';
import { RunView } from './runview';
import { Run, Waiting } from './schema';

/** A sentence, and a button that acts on it. */
class Offer {
  readonly node: HTMLElement;
  private readonly text = element('span', 'offer-text');
  private readonly button: HTMLButtonElement;

  constructor(label: string, action: () => void) {
    this.button = button('accept', label, action);
    this.node = element('div', 'offer', this.text, this.button);
  }

  show(text: string, canAccept: boolean): void {
    setText(this.text, text);
    this.node.hidden = !text;
    this.button.hidden = !canAccept;
  }
}

/** What lies between one cell's source and its output. Parts are changed in place, or they would lose a click. */
export class CellView extends Widget {
  private readonly views = new Map<number, RunView>();
  private readonly latest = element('div', 'latest');
  private readonly earlier = element('div', 'earlier');
  private readonly replace = new Offer('Replace', () => this.cancelEarlier());
  private readonly runNow = new Offer('Run now', () => this.stopWaiting());
  private replaceable: Run[] = [];
  private waiting: Waiting | undefined;

  constructor(private readonly link: Link) {
    super();
    this.addClass('gpucells-cellview');
    this.node.append(this.latest, this.replace.node, this.earlier, this.runNow.node);
  }

  /** `runs` are in the order of their numbers. */
  display(runs: Run[], waiting: Waiting | undefined): void {
    for (const [number, view] of this.views) {
      if (!runs.some(run => run.number === number)) {
        view.node.remove();
        this.views.delete(number);
      }
    }
    for (const run of runs) {
      const view = this.views.get(run.number) ?? new RunView(this.link, 'badge');
      const group = run.current ? this.latest : this.earlier;
      this.views.set(run.number, view);
      if (view.node.parentElement !== group) {
        group.append(view.node);
      }
      view.show(run);
    }
    this.offerToReplace(runs);
    this.waiting = waiting;
    const risks = waiting?.risks.map(risk => `\n• ${risk}`).join('').replaceAll('`', '');
    this.runNow.show(risks ? `If it runs without waiting:${risks}` : '', true);
  }

  private offerToReplace(runs: Run[]): void {
    const earlier = runs.filter(run => !run.current);
    const hasSuccessor = runs.some(run => run.current && ['queued', 'running', 'done'].includes(run.state));
    this.replaceable = hasSuccessor ? earlier.filter(run => run.state !== 'stopping') : [];
    const [fact, them] =
      earlier.length === 1
        ? ['An earlier run of this cell has not finished. Its output is not shown.', 'it']
        : [`${earlier.length} earlier runs of this cell have not finished. Their output is not shown.`, 'them'];
    const offer = this.replaceable.length ? ` Replace cancels ${them} and keeps the new run.` : '';
    this.replace.show(earlier.length ? fact + offer : '', Boolean(offer));
  }

  private cancelEarlier(): void {
    // Newest first, or ending one would start another.
    [...this.replaceable].reverse().forEach(run => this.link.send({ type: 'cancel', run: run.number }));
  }

  private stopWaiting(): void {
    if (this.waiting) {
      this.link.send({ type: 'runNow', number: this.waiting.number });
    }
  }
}
