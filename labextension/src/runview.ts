import { breakable, button, element, setText } from './dom';
import { facts, hint, note, stateOf, SYMBOLS } from './format';
import { Link } from './link';
import { isFinished, Run } from './schema';

/** One run, as a badge or a row. It is changed in place: a button that is replaced loses a click. */
export class RunView {
  readonly node: HTMLElement;
  private number = -1;
  private readonly symbol = element('span', 'symbol');
  private readonly state = element('span', 'state');
  private readonly facts = element('span', 'facts');
  private readonly progress = element('progress', 'progress');
  private readonly note = element('span', 'note');
  private readonly cancel = button('cancel', 'Cancel', () => this.link.send({ type: 'cancel', run: this.number }));

  constructor(
    private readonly link: Link,
    private readonly kind: 'badge' | 'row',
    private readonly name: HTMLElement = element('span', 'name')
  ) {
    this.symbol.ariaHidden = 'true';
    const pill = element('span', 'pill', this.symbol, this.state);
    // Cancel comes early so that a badge's text can flow around it.
    this.node = element('div', kind, pill, this.cancel, name, this.facts, this.progress, this.note);
  }

  show(run: Run): void {
    const state = stateOf(run);
    const [done, total] = run.progress ?? [0, null];
    this.number = run.number;
    this.node.dataset.state = state;
    setText(this.symbol, SYMBOLS[state]);
    setText(this.state, state);
    if (this.name.textContent !== run.name) {
      this.name.replaceChildren(...breakable(run.name));
    }
    this.showFacts(facts(run, this.link.devices, this.link.now));
    const story = [note(run), hint(run)].filter(Boolean).join('. ');
    setText(this.note, this.kind === 'badge' ? story : note(run));
    this.note.title = this.note.textContent === story ? '' : story;
    this.progress.hidden = !total || isFinished(run);
    this.progress.value = total ? done / total : 0;
    this.cancel.hidden = isFinished(run);
    this.cancel.ariaLabel = `Cancel ${run.name}`;
  }

  /** Each has an element, so that a line breaks between two and not inside one. */
  private showFacts(all: string[]): void {
    if (this.facts.textContent !== all.join(' · ')) {
      const pieces = all.map((fact, at) => element('span', 'fact', at < all.length - 1 ? `${fact} ·` : fact));
      this.facts.replaceChildren(...pieces.flatMap(piece => [' ', piece]).slice(1));
    }
  }
}
